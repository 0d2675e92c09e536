# The guessing game, guided by a frozen value model. The reward only watches.
extends: ppo_guessing.yaml
algorithm: dvpo
critic: ../../runs/methods/guess_values/final
output_dir: ../../runs/methods/dvpo
