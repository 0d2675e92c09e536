# The text mix, with the stories' activations held near where they began.
extends: grpo.yaml
algorithm: {name: gere, text_mix: {path: data/stories-train.jsonl, anchor_texts: 64}}
output_dir: ../../runs/suite/gere
