# The baseline of the methods that have a critic.
extends: grpo.yaml
algorithm: ppo
rollout: {prompts_per_step: 64, samples_per_prompt: 1}
output_dir: ../../runs/methods/ppo
