# Soft Q-learning on all the samples, right or wrong.
extends: sft.yaml
algorithm: dqo
output_dir: ../../runs/methods/dqo
