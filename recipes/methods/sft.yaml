# The offline methods' baseline, on the starting model's own samples.
extends: grpo.yaml
data: data/samples.jsonl
algorithm: sft
rollout: {prompts_per_step: 64, samples_per_prompt: 1}
train: {steps: 100}
tracking: {episodes_per_step: 0}
output_dir: ../../runs/methods/sft
