# A dialogue in which an early guess earns nothing, but its answer narrows the later ones.
extends: ppo_in_turns.yaml
data: {train: 'seeds:0..9999'}
eval:
  sets:
    test: {path: 'seeds:10000..10511'}
agent: {function: 'chains.py:guessing'}
output_dir: ../../runs/methods/ppo_guessing
