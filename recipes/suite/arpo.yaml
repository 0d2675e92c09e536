# The cave, where a group of failures borrows an earlier success. No episodes go to choosing tasks.
extends: loop.yaml
algorithm: {name: arpo, select_tasks: 0}
output_dir: ../../runs/suite/arpo
