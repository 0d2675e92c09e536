# The pairs of dpo.yaml, with each side taken singly.
extends: dpo.yaml
algorithm: kto
output_dir: ../../runs/pipeline/kto
