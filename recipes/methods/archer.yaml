# With fewer updates and a shorter warm-up than the preset's, to suit 40 steps.
extends: ppo_in_turns.yaml
algorithm: {name: archer, critic_updates: 4, policy_updates: 1, turns_per_update: 64}
critic: {warmup_steps: 10}
output_dir: ../../runs/methods/archer
