# For DVPO, in place of stage 2: a head learns, token by token, whether a review is the preferred one.
model: ../../runs/pipeline/sft/final
data: data/pairs-train.jsonl
eval:
  every: 0
  sets:
    test: {path: data/pairs-test.jsonl, limit: 128}
algorithm: value_model
rollout:
  prompts_per_step: 16
train:
  steps: 50
  learning_rate: 1e-3
  schedule: linear
output_dir: ../../runs/pipeline/value_model
