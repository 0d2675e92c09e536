# The cave, where the policy also imitates its own good episodes. Its ramp and buffer are scaled to this run.
extends: loop.yaml
algorithm: {name: spear, ramp_steps: 4, replay_episodes: 4}
output_dir: ../../runs/suite/spear
