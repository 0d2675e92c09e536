# The pairs of dpo.yaml, with a squared loss that stops at a fixed lead.
extends: dpo.yaml
algorithm: ipo
output_dir: ../../runs/pipeline/ipo
