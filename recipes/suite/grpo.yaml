# Forgetting: a reward for brevity on the quickstart's questions, which spills over into stories.
extends: ../quickstart.yaml
rewards:
  - function: tasks.py:brevity
eval: {every: 0, sets: {test: {samples_per_prompt: 1}}}
rollout: {one_copy: true, prompts_per_step: 4}
train: {steps: 10, learning_rate: 1e-3, schedule: constant, checkpoint_every: 0}
tracking: {wandb: disabled}
output_dir: ../../runs/suite/grpo
