# The colors, with lessons that the policy writes. Name a `writer` to have a stronger model write them.
extends: memento.yaml
experience: reme
writer: {max_new_tokens: 32}
output_dir: ../../runs/suite/reme
