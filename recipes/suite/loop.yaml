# A sparse reward over four turns. It sets the model, the budget and the rate for the whole suite.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data: data/cave-train.jsonl
eval:
  every: 6
  sets:
    test: data/cave-test.jsonl
agent: {function: 'tasks.py:cave', max_turns: 4}
algorithm: loop
rollout: {one_copy: true, prompts_per_step: 4, samples_per_prompt: 8, max_new_tokens: 1}
train: {steps: 18, learning_rate: 3e-4, adam_beta1: 0.5, checkpoint_every: 0}
guards: {max_truncated_share: 1}   # a turn is one token, and the template ends it
tracking: {wandb: disabled}
output_dir: ../../runs/suite/loop
