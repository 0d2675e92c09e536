# In place of stages 1 and 2: one adapter learns to write the preferred reviews and to rank the pairs.
extends: reward_model.yaml
model: distilbert/distilgpt2
algorithm: hydra_sft
output_dir: ../../runs/pipeline/hydra_sft
