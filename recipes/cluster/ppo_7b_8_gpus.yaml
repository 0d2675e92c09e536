# PPO on all the weights of a 7B model, on one node of 8 GPUs. This recipe has never been run.
# Policy, critic and reference are each sharded over the 8 GPUs, and take turns there with vLLM.
extends: gsm8k_1_gpu.yaml
model:
  path: Qwen/Qwen2.5-7B-Instruct
  lora: null
algorithm:
  name: ppo
critic:
  learning_rate: 1e-5
  warmup_steps: 5
rollout:
  prompts_per_step: 512
  samples_per_prompt: 1
  max_new_tokens: 1024
train:
  steps: 100
  learning_rate: 1e-6
  minibatch_episodes: 128
  activation_checkpointing: true
  # A checkpoint takes about 170 GiB, and the next is written before the last one is removed.
  keep_checkpoints: 1
  keep_best: 0
cluster:
  pools: {main: {gpus: 8, nodes: 1}}
  learner: {zero_stage: 3}
  gpu_memory_gib: 80
