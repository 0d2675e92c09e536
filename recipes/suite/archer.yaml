# The dialogue, with a critic of whole turns. It gets a tenth of the preset's updates, to suit a CPU.
extends: ppo.yaml
algorithm: {name: archer, critic_updates: 5}
critic: {warmup_steps: 4}
output_dir: ../../runs/suite/archer
