# The chance of ending rightly from each token on, from replies that branch at every line.
model:
  path: ../../runs/methods/pretrain/final
  lora: {rank: 8, alpha: 16}
data: {train: data/branches.jsonl, chat_template: true}
algorithm: success_model
rollout: {prompts_per_step: 64}
train: {steps: 400, learning_rate: 5e-3, schedule: linear, microbatch_tokens: 4096, checkpoint_every: 0}
tracking: {wandb: disabled, episodes_per_step: 0}
output_dir: ../../runs/methods/success_model
