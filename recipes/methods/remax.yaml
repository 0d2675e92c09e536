# PPO's batch, with the greedy reply in place of a critic.
extends: ppo.yaml
algorithm: remax
output_dir: ../../runs/methods/remax
