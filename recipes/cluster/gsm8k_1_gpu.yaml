# GRPO on GSM8K, with vLLM and the learner taking turns on one GPU. This recipe has never been run.
# The data is OpenAI's (Cobbe et al., 2021). In this folder:
#   hf download openai/gsm8k --repo-type dataset --local-dir data/gsm8k
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
  lora: {rank: 32, alpha: 32}
data:
  train: data/gsm8k/main/train-00000-of-00001.parquet
eval:
  every: 20
  sets:
    test: {path: data/gsm8k/main/test-00000-of-00001.parquet, temperature: 0}
rewards:
  - name: math
algorithm:
  name: grpo
rollout:
  prompts_per_step: 32
  samples_per_prompt: 8
  max_new_tokens: 512
train:
  steps: 200
  learning_rate: 3e-5
  checkpoint_every: 20
  keep_checkpoints: 3
cluster:
  pools: {main: {gpus: 1}}
  gpu_memory_gib: 24
