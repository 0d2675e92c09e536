# Teaches a small chat model to answer arithmetic questions briefly and correctly. Runs on a CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: arithmetic/train.jsonl
eval:
  every: 10
  sets:
    test: {path: arithmetic/test.jsonl, samples_per_prompt: 4}
rewards:
  - function: arithmetic/reward.py:score
algorithm:
  name: grpo
  kl_coef: 0.0
rollout:
  prompts_per_step: 6
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 20
  learning_rate: 3e-4
  schedule: linear
  adam_beta1: 0.5
seed: 0
