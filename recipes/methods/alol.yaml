# Learns from the samples that beat the value of their prompt.
extends: sft.yaml
algorithm: alol
critic: ../../runs/methods/value_model/final
output_dir: ../../runs/methods/alol
