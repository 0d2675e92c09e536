# Episodes of up to 64,000 tokens, on one node of 8 GPUs. This recipe has never been run.
# Four GPUs share each of the learner's passes, so each holds a quarter of an episode's activations.
# The data is that of the recipe which this one extends.
extends: replies_16k.yaml
rollout:
  prompts_per_step: 8
  max_prompt_tokens: 1000
  max_new_tokens: 63000
cluster:
  learner: {sequence_parallel: 4}
