# Many hot samples of few prompts, near a reference that follows the policy.
extends: grpo.yaml
algorithm: t1
rollout: {prompts_per_step: 4, samples_per_prompt: 64}
output_dir: ../../runs/methods/t1
