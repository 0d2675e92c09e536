# GRPO on an adapter for Qwen3.5, which has recurrent layers and a vision tower, on one node of 8 GPUs.
# This recipe has never been run. The tower is frozen, and an image passes through it once for a whole group.
# The data is Geometry3K (Lu et al., 2021). In this folder:
#   hf download hiyouga/geometry3k --repo-type dataset --local-dir data/geometry3k
model:
  path: Qwen/Qwen3.5-9B
  lora: {rank: 32, alpha: 32}
data:
  train: data/geometry3k/data/train-00000-of-00001.parquet
  prompt_key: problem
  answer_key: answer
  overlong: drop
eval:
  every: 20
  sets:
    test: {path: data/geometry3k/data/test-00000-of-00001.parquet, temperature: 0.6, top_p: 0.95}
rewards:
  - {name: math, workers: 8}
algorithm:
  name: grpo
rollout:
  prompts_per_step: 64
  samples_per_prompt: 8
  max_prompt_tokens: 2048
  max_new_tokens: 4096
train:
  steps: 100
  learning_rate: 2e-5
  activation_checkpointing: true
  keep_checkpoints: 3
cluster:
  pools: {main: {gpus: 8, nodes: 1}}
  learner: {zero_stage: 2}
  gpu_memory_gib: 80
