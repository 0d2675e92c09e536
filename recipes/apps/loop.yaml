# LOOP teaches which of a phone's apps answer a question. Each takes two or three calls, then an answer.
model: ../../runs/apps/sft/final
data: seeds:0..9999
eval:
  every: 10
  sets:
    test: seeds:10000..10127
agent:
  environment: phone.py:Phone
  max_turns: 4
algorithm: loop
rollout:
  prompts_per_step: 8
  max_new_tokens: 6
train:
  steps: 30
  learning_rate: 2e-4
  adam_beta1: 0.5
  schedule: linear
  minibatch_episodes: null
output_dir: ../../runs/apps/loop
