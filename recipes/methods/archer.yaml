# The guessing game, with a critic of whole turns that learns from replay.
extends: ppo_guessing.yaml
algorithm: archer
output_dir: ../../runs/methods/archer
