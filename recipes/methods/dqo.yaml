# Soft Q-learning on all the samples, right or wrong. With the preset's beta it drifts from them.
extends: sft.yaml
algorithm: {name: dqo, beta: 0.3}
output_dir: ../../runs/methods/dqo
