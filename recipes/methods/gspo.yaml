# One ratio for a whole reply. It differs from 1 only in a step's second update.
extends: grpo.yaml
algorithm: gspo
train: {minibatch_episodes: 32}
output_dir: ../../runs/methods/gspo
