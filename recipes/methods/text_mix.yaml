# GRPO that goes on predicting stories.
extends: brevity.yaml
algorithm: {name: text_mix, text_mix: data/stories-train.jsonl}
output_dir: ../../runs/methods/text_mix
