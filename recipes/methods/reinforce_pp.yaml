# PPO's batch, with whitened returns in place of a critic.
extends: ppo.yaml
algorithm: reinforce_pp
output_dir: ../../runs/methods/reinforce_pp
