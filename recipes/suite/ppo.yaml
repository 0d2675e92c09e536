# Credit across a dialogue: three guesses at a number, each answered with "Higher." or "Lower."
extends: loop.yaml
data: 'seeds:0..9999'
eval: {every: 6, sets: {test: 'seeds:10000..10127'}}
agent: {environment: null, function: 'tasks.py:questions', max_turns: 3}
algorithm: ppo
rollout: {prompts_per_step: 32, samples_per_prompt: 1}
train: {steps: 18, epochs: 1}
output_dir: ../../runs/suite/ppo
