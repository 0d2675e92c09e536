# Groups whose rewards are all equal are replaced. A right reply is nearly as long as the limit, which is raised.
extends: grpo.yaml
algorithm: dapo
rollout: {prompts_per_step: 4, samples_per_prompt: 16, max_new_tokens: 28}
output_dir: ../../runs/methods/dapo
