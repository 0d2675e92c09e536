# GRPO on an adapter for a 32B model, on four nodes of 8 GPUs. This recipe has never been run.
# Two nodes learn and two generate. The frozen base is sharded within each learning node, so only the
# adapter and its gradients cross the network.
# The data is MATH (Hendrycks et al., 2021). In this folder:
#   hf download nlile/hendrycks-MATH-benchmark --repo-type dataset --local-dir data/math
model:
  path: Qwen/Qwen2.5-32B-Instruct
  lora: {rank: 32, alpha: 32}
data:
  train: data/math/data/train-00000-of-00001.parquet
  prompt_key: problem
  answer_key: answer
  overlong: drop
eval:
  every: 20
  sets:
    test: {path: data/math/data/test-00000-of-00001.parquet, temperature: 0}
rewards:
  - {name: math, workers: 8}
algorithm:
  name: grpo
rollout:
  prompts_per_step: 128
  samples_per_prompt: 8
  max_prompt_tokens: 1024
  max_new_tokens: 2048
train:
  steps: 200
  learning_rate: 2e-5
  activation_checkpointing: true
  keep_checkpoints: 3
cluster:
  pools:
    learning: {gpus: 16, nodes: 2}
    generating: {gpus: 16, nodes: 2}
  learner: {pool: learning, zero_stage: 3, base_shards: 8}
  generator: {pool: generating, tensor_parallel: 4}
  gpu_memory_gib: 80
