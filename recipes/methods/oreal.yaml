# One right and one wrong reply of each group, weighed token by token.
extends: grpo.yaml
algorithm: oreal
output_dir: ../../runs/methods/oreal
