# Ratios are clipped as weights, so no token loses its gradient.
extends: gspo.yaml
algorithm: cispo
output_dir: ../../runs/methods/cispo
