# The pairs of dpo.yaml, with SFT on the chosen side and no reference.
extends: dpo.yaml
algorithm: orpo
output_dir: ../../runs/pipeline/orpo
