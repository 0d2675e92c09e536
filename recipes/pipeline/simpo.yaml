# The pairs of dpo.yaml, with no reference.
extends: dpo.yaml
algorithm: simpo
output_dir: ../../runs/pipeline/simpo
