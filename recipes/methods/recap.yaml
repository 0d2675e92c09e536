# The text mix and a second reward, with their weights adapted.
extends: text_mix.yaml
algorithm: recap
rewards:
  - function: chains.py:score
  - {function: 'chains.py:well_formed', weight: 0.1, sources: [train]}
output_dir: ../../runs/methods/recap
