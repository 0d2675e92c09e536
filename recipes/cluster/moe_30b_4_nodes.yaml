# GRPO on all the weights of a 30B mixture of experts, on four nodes of 8 GPUs. This recipe has never been run.
# Three nodes learn, and broadcast each version to the one that generates. The learners use the experts that
# the sampler chose. The data is that of the recipe which this one extends.
extends: lora_32b_4_nodes.yaml
model:
  path: Qwen/Qwen3-30B-A3B-Instruct-2507
  lora: null
rollout:
  routing_replay: true
train:
  learning_rate: 1e-6
  keep_checkpoints: 1
  keep_best: 0
cluster:
  pools:
    learning: {gpus: 24, nodes: 3}
    generating: {gpus: 8, nodes: 1}
  learner: {base_shards: null}
  generator: {tensor_parallel: 2}
