# Stage 2: a copy of the SFT adapter and a new head learn which review of a pair is preferred.
model: ../../runs/pipeline/sft/final
data: data/pairs-train.jsonl
eval:
  every: 0
  sets:
    test: data/pairs-test.jsonl
algorithm:
  name: reward_model
  center_coef: 0.01
rollout:
  prompts_per_step: 16
train:
  steps: 50
  learning_rate: 1e-3
  schedule: linear
output_dir: ../../runs/pipeline/reward_model
