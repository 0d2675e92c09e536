# The task of remax.yaml, with a critic that is a second adapter on the policy's backbone.
extends: remax.yaml
algorithm: ppo
critic:
  learning_rate: 3e-4
