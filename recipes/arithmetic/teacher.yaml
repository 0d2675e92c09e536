# The quickstart on a larger model, as a teacher for distill.yaml.
extends: ../quickstart.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct
eval: {every: 0}
output_dir: ../../runs/teacher
