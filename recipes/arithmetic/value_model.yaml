# A value model for the quickstart task. make_pairs.py writes its data from a finished run.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: pairs.jsonl
algorithm: value_model
rollout:
  prompts_per_step: 8
train:
  steps: 24
  learning_rate: 5e-4
  schedule: linear
output_dir: ../../runs/arithmetic-value-model
