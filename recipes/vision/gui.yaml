# SmolVLM learns to follow the instruction on a MiniWoB++ page, which it sees only as a screenshot.
# It needs the extra `miniwob`, Chromium and its driver.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs: {do_image_splitting: false}
data: seeds:0..47
eval:
  every: 0
  sets: {test: {path: "seeds:1000..1047", samples_per_prompt: 4}}
agent:
  environment: miniwob
  options: {task: click-button}
  max_turns: 2
algorithm: {name: arpo, select_tasks: 0}
rollout: {prompts_per_step: 6, samples_per_prompt: 8, max_new_tokens: 8}
train: {steps: 16, learning_rate: 2e-4, schedule: linear, adam_beta1: 0.5}
