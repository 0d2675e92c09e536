# A sparse reward over six turns. The caves are few, so that a task comes again and ARPO has something to replay.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data: 'seeds:0..11'
eval:
  every: 4
  sets:
    test: 'seeds:10000..10063'
agent: {environment: 'tasks.py:Cave', max_turns: 6}
algorithm: loop
rollout: {one_copy: true, prompts_per_step: 4, samples_per_prompt: 8, max_new_tokens: 1}
train: {steps: 12, epochs: 2, learning_rate: 3e-4, adam_beta1: 0.5, checkpoint_every: 0}
guards: {max_truncated_share: 1}   # a turn is one token, and the template ends it
tracking: {wandb: disabled}
output_dir: ../../runs/suite/loop
