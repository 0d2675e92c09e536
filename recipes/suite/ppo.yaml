# Credit across a dialogue: three guesses at a number, each answered with "Higher." or "Lower."
extends: loop.yaml
data: {train: 'seeds:0..9999'}
eval:
  sets:
    test: 'seeds:10000..10127'
agent: {function: 'tasks.py:questions', max_turns: 3}
algorithm: ppo
rollout: {prompts_per_step: 32, samples_per_prompt: 1}
output_dir: ../../runs/suite/ppo
