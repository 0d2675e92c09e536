# Two replies to a prompt and three branches of each, so as many as in grpo.yaml.
extends: grpo.yaml
algorithm: {name: cure, overlong_penalty: 0.0}
rollout: {samples_per_prompt: 2}
output_dir: ../../runs/methods/cure
