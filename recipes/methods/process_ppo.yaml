# PPO, with Clip and Delta on the scores that chains.py gives each line.
extends: ppo.yaml
algorithm: process_ppo
output_dir: ../../runs/methods/process_ppo
