# The weights stay frozen. Earlier questions and what came of them are put before each new one.
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: {train: data/colors-train.jsonl, system_prompt: 'Answer in one word: red, blue, green or black.'}
eval:
  every: 0
  sets:
    test: {path: data/colors-test.jsonl, temperature: 0}
rewards:
  - function: tasks.py:colors
experience: memento
rollout: {one_copy: true, prompts_per_step: 24, samples_per_prompt: 4, max_new_tokens: 8, temperature: 0.9}
train: {steps: 3, checkpoint_every: 0}
guards: {max_truncated_share: 1}
tracking: {wandb: disabled}
output_dir: ../../runs/suite/memento
