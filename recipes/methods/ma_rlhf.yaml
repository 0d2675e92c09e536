# A macro action is one line. The KL term is that of the baseline.
extends: ppo.yaml
algorithm: {name: ma_rlhf, macro_tokens: 6, kl_coef: 0.01}
output_dir: ../../runs/methods/ma_rlhf
