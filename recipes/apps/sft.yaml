# Teaches the format of the phone's commands, from random ones. Run make_calls.py first.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: calls.jsonl
algorithm: sft
rollout:
  prompts_per_step: 12
train:
  steps: 24
  learning_rate: 1e-3
  schedule: linear
  checkpoint_every: 0
output_dir: ../../runs/apps/sft
