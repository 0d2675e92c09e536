# The text mix, with its weight and the reward's adapted.
extends: text_mix.yaml
algorithm: recap
output_dir: ../../runs/methods/recap
