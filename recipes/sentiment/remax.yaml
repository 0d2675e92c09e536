# Teaches distilgpt2 to continue a review favourably, as a sentiment classifier judges it. Runs on a CPU.
model:
  path: distilbert/distilgpt2
  lora: {rank: 16, alpha: 32}
data:
  train: train.jsonl
eval:
  every: 10
  sets:
    test: {path: test.jsonl, samples_per_prompt: 2}
rewards:
  - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, id: positive}
algorithm: remax
rollout:
  prompts_per_step: 32
  max_new_tokens: 16
train:
  steps: 20
  learning_rate: 1e-3
  schedule: linear
  adam_beta1: 0.5
guards:
  max_truncated_share: 1   # distilgpt2 never ends a text this early
