# The text mix, with the stories' activations held near where they began.
extends: text_mix.yaml
algorithm: gere
output_dir: ../../runs/methods/gere
