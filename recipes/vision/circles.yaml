# SmolVLM learns to count the red circles in a picture. `make vision` draws the data and runs this.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs: {do_image_splitting: false}   # 64 tokens an image, not over 1,000
data: data/train.jsonl
eval:
  every: 20
  sets: {test: {path: data/test.jsonl, samples_per_prompt: 8}}
rewards: [{function: "circles.py:counted"}]
algorithm: {name: grpo, kl_coef: 0}
rollout: {prompts_per_step: 8, samples_per_prompt: 8, max_new_tokens: 10}
train: {steps: 40, learning_rate: 2e-4, schedule: linear, adam_beta1: 0.5}
