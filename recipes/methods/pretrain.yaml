# Makes the model that every other recipe here starts from. `make methods` runs it, and makes their data.
model: {path: data/model, lora: null}
data: {train: data/pretraining.jsonl, chat_template: false}
eval:
  every: 0
  sets:
    stories: data/stories-test.jsonl
algorithm: sft
rollout: {prompts_per_step: 64}
train:
  steps: 1500
  learning_rate: 5e-3
  adam_beta2: 0.98
  warmup_steps: 30
  schedule: cosine
  microbatch_tokens: 4096
  checkpoint_every: 0
tracking: {wandb: disabled, episodes_per_step: 0}
output_dir: ../../runs/methods/pretrain
