# The text mix, with its weight and the reward's adapted.
extends: grpo.yaml
algorithm: {name: recap, text_mix: data/stories-train.jsonl, reweight: {window: 2}}
output_dir: ../../runs/suite/recap
