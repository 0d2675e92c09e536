# In place of stages 2 and 3: the SFT adapter learns from the pairs directly.
model: ../../runs/pipeline/sft/final
data: data/pairs-train.jsonl
eval:
  every: 0
  sets:
    pairs: {path: data/pairs-test.jsonl, limit: 128}
    test: {path: data/prompts-test.jsonl, limit: 128}
rewards:
  - model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    id: classifier
    sources: [prompts-test]
algorithm: dpo
rollout:
  one_copy: true
  prompts_per_step: 16
  max_new_tokens: 20
train:
  steps: 10
  learning_rate: 1e-3
  schedule: linear
  adam_beta1: 0.5
output_dir: ../../runs/pipeline/dpo
