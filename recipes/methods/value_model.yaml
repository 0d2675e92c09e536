# A-LoL's value of a prompt. The paper scores greedy replies,
# but here those are all right, and none could beat them.
model:
  path: ../../runs/methods/pretrain/final
  lora: {rank: 8, alpha: 16}
data: {train: data/samples.jsonl, chat_template: true}
algorithm: {name: value_model, lam: 1.0}
rollout: {prompts_per_step: 64}
train: {steps: 60, learning_rate: 5e-3, schedule: linear, microbatch_tokens: 4096, checkpoint_every: 0}
tracking: {wandb: disabled, episodes_per_step: 0}
output_dir: ../../runs/methods/value_model
