# Stage 1: distilgpt2 learns to write reviews, favourable or not. make_data.py writes data/.
model: distilbert/distilgpt2
data: data/reviews-train.jsonl
eval:
  every: 0
  sets:
    test: {path: data/reviews-test.jsonl, limit: 128}
algorithm: sft
train:
  steps: 20
  learning_rate: 2e-3
  schedule: linear
output_dir: ../../runs/pipeline/sft
