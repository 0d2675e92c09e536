# The same, while it goes on predicting stories.
extends: grpo.yaml
algorithm: {name: text_mix, text_mix: data/stories-train.jsonl}
output_dir: ../../runs/suite/text_mix
