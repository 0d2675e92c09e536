# The task, the budget and the rate that all the methods here share.
model:
  path: ../../runs/methods/pretrain/final
  lora: {rank: 8, alpha: 16}
data: {train: data/train.jsonl, chat_template: true}
eval:
  every: 0
  sets:
    test: {path: data/test.jsonl, samples_per_prompt: 2}
rewards:
  - function: chains.py:score
algorithm: grpo
rollout:
  one_copy: true
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 20
train:
  steps: 40
  learning_rate: 1e-3
  microbatch_tokens: 4096
  checkpoint_every: 0
tracking: {wandb: disabled}
output_dir: ../../runs/methods/grpo
