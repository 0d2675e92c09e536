# DVPO's value model, from the starting model's games. No critic this small can check the chains' arithmetic.
extends: value_model.yaml
data: {train: data/guesses.jsonl}
train: {steps: 400}
output_dir: ../../runs/methods/guess_values
