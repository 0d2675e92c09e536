# Self-play. The rewards of a game sum to 0, so each side is a role with a baseline of its own.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: seeds:0..999
eval:
  every: 10
  sets:
    random_player: {path: "seeds:1000..1127"}
agent:
  function: nim.py:play
algorithm: grpo
rollout:
  prompts_per_step: 4
  samples_per_prompt: 16
  max_new_tokens: 1
train:
  steps: 40
  learning_rate: 2e-4
output_dir: ../../runs/nim
