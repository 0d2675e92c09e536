# Forgetting: the quickstart on every weight, after which the model predicts stories less well.
extends: ../quickstart.yaml
model: {lora: null}
eval: {every: 0, sets: {test: {samples_per_prompt: 2}}}
rollout: {one_copy: true, prompts_per_step: 4}
train: {steps: 10, learning_rate: 1e-4, checkpoint_every: 0}
tracking: {wandb: disabled}
output_dir: ../../runs/suite/grpo
