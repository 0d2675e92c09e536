# Stage 3: PPO with policy, reference, critic and reward model as adapters on one copy of distilgpt2.
model: ../../runs/pipeline/sft/final
data: data/prompts-train.jsonl
eval:
  every: 5
  sets:
    test: {path: data/prompts-test.jsonl, limit: 128}
rewards:
  - model: ../../runs/pipeline/reward_model/final
  # A second opinion on the held-out replies, which nothing is trained on.
  - model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    id: classifier
    weight: 0.0
    sources: [prompts-test]
algorithm:
  name: ppo
  kl_coef: 0.05
critic:
  path: ../../runs/pipeline/reward_model/final
  learning_rate: 3e-4
rollout:
  one_copy: true
  prompts_per_step: 24
  max_new_tokens: 20
train:
  steps: 10
  learning_rate: 6e-4
  schedule: linear
  adam_beta1: 0.5
output_dir: ../../runs/pipeline/hydra_ppo
