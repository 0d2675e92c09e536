# The policy mends a file in a workspace, and hidden tests give the reward. Run make_tasks.py first.
# It takes a model that can already call tools, and so a GPU.
model: Qwen/Qwen3-1.7B
data:
  train: data/train.jsonl
  template_kwargs: {enable_thinking: false}
eval:
  every: 10
  sets:
    test: data/test.jsonl
agent:
  workspace: {seconds: 10}
  append_only: true
  max_turns: 8
algorithm: grpo
rollout:
  prompts_per_step: 8
  max_new_tokens: 256
train:
  steps: 50
output_dir: ../../runs/mend
