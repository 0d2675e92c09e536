# The quickstart task, guided by the frozen model of value_model.yaml. The reward only watches.
extends: ../quickstart.yaml
algorithm:
  name: dvpo
critic: ../../runs/arithmetic-value-model/final
rollout:
  prompts_per_step: 16
  samples_per_prompt: 1
