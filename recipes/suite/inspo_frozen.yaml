# Only the instructions learn. Training the weights would soon make them all as good as each other.
extends: inspo.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct
algorithm: {advantage: frozen}
output_dir: ../../runs/suite/inspo_frozen
