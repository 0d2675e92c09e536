# The same chains, one operation a turn.
extends: ppo.yaml
rewards: []
agent: {function: 'chains.py:in_turns', max_turns: 3}
rollout: {max_new_tokens: 4}
output_dir: ../../runs/methods/ppo_in_turns
