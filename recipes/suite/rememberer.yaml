# The colors, with the best and the worthless replies to the nearest questions.
extends: memento.yaml
experience: rememberer
output_dir: ../../runs/suite/rememberer
