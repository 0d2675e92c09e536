# GRPO on every weight, for short replies. Stories suffer too, so it is the baseline against forgetting.
extends: grpo.yaml
model: {lora: null}
rewards:
  - function: chains.py:brevity
output_dir: ../../runs/methods/brevity
