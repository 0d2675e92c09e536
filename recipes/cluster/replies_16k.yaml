# Reasoning with replies of up to 16,000 tokens, on one node of 8 GPUs. This recipe has never been run.
# Each GPU holds the whole frozen base. Memory follows one episode, not the batch.
# The data is MATH (Hendrycks et al., 2021). In this folder:
#   hf download nlile/hendrycks-MATH-benchmark --repo-type dataset --local-dir data/math
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
  lora: {rank: 32, alpha: 32}
data:
  train: data/math/data/train-00000-of-00001.parquet
  prompt_key: problem
  answer_key: answer
  overlong: drop
eval:
  every: 20
  sets:
    test: {path: data/math/data/test-00000-of-00001.parquet, temperature: 0.6, top_p: 0.95}
rewards:
  - {name: math, workers: 8}
algorithm:
  name: dapo
rollout:
  prompts_per_step: 32
  samples_per_prompt: 8
  max_prompt_tokens: 1024
  max_new_tokens: 16000
train:
  steps: 200
  learning_rate: 2e-5
  activation_checkpointing: true
  keep_checkpoints: 3
  timeout_seconds: 14400
cluster:
  pools: {main: {gpus: 8, nodes: 1}}
  learner: {zero_stage: 2}
  gpu_memory_gib: 80
