# The cave, where the policy also imitates its own good episodes.
extends: loop.yaml
algorithm: spear
output_dir: ../../runs/suite/spear
