# Each reply against the mean of the others in its group.
extends: grpo.yaml
algorithm: rloo
rollout: {prompts_per_step: 16, samples_per_prompt: 4}
output_dir: ../../runs/methods/rloo
