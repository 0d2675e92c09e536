# PPO, without the replies that the policy is surest of.
extends: ppo.yaml
algorithm: esrl
output_dir: ../../runs/methods/esrl
