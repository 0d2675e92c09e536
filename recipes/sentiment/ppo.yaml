# The task of remax.yaml, with a critic that is a second adapter on the policy's backbone.
extends: remax.yaml
algorithm:
  name: ppo
  kl_coef: 0.05
critic:
  learning_rate: 3e-4
