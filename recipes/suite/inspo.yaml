# The quickstart's arithmetic, where only a reply that ends in time counts. One instruction asks for that.
extends: ../quickstart.yaml
algorithm:
  name: inspo
  inspo:
    instructions: [Explain your reasoning in detail., Tell a story about it., Reply with only a number., Write a poem.]
eval: {every: 0, sets: {test: {samples_per_prompt: 1}}}
rollout: {one_copy: true, prompts_per_step: 8, samples_per_prompt: 4}
train: {steps: 10, checkpoint_every: 10}
tracking: {wandb: disabled}
output_dir: ../../runs/suite/inspo
