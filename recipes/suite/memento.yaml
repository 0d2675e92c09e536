# The weights stay frozen. Earlier tickets and what came of them are put before each new one.
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: {train: data/desks-train.jsonl, system_prompt: Answer in one word.}
eval:
  every: 0
  sets:
    test: {path: data/desks-test.jsonl, temperature: 0}
rewards:
  - function: tasks.py:desks
experience: memento
rollout: {one_copy: true, prompts_per_step: 8, samples_per_prompt: 4, max_new_tokens: 1}
train: {steps: 12, checkpoint_every: 0}
guards: {max_truncated_share: 1}
tracking: {wandb: disabled}
output_dir: ../../runs/suite/memento
