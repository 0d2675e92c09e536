# GRPO, with no division by a group's spread or a reply's length.
extends: grpo.yaml
algorithm: dr_grpo
output_dir: ../../runs/methods/dr_grpo
