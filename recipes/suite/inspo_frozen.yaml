# Only the instructions learn. Training the weights would soon make them all as good as each other.
extends: inspo.yaml
model: {path: HuggingFaceTB/SmolLM2-360M-Instruct, dtype: bfloat16}
algorithm: {advantage: frozen}
output_dir: ../../runs/suite/inspo_frozen
