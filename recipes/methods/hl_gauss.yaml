# PPO with a critic that classifies the return.
extends: ppo.yaml
algorithm: hl_gauss
critic: {value_range: [-0.2, 1.2]}
output_dir: ../../runs/methods/hl_gauss
