"""The recipe's `cluster` section: pools of devices, and the workers that each role has in them."""

import re
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from rlhf.errors import suggest
from rlhf.recipe.section import Count, Label, Positive, Section, Text, Whole

# Each of these would change the gradient, or is set from another key of the recipe.
_DEEPSPEED_OWN = {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("managed_gradient_accumulation", "prescale_gradients", "gradient_predivide_factor"),
    *("gradient_clipping", "optimizer", "scheduler", "fp16", "bf16", "amp", "torch_autocast", "data_types"),
    *("tensor_parallel", "pipeline", "sequence_parallel_size", "expert_parallel", "hybrid_engine"),
}
_ZERO_OWN = re.compile("stage$|offload_|cpu_offload|zero_quantized|zenflow|reflow|compute_grad_norm")


class PoolSettings(Section):
    """The recipe's settings for one pool of GPUs or CPUs."""

    gpus: Whole = 0
    """GPUs in all."""
    cpus: Whole = 0
    """CPUs in all. A pool with GPUs needs none."""
    nodes: Count | None = None
    """The pool is cut into this many equal parts. By default, as few as fit."""
    min_nodes: Count | None = None
    """If a lost node is not back in `wait_seconds`, the run [goes on with fewer](recovery.md#fewer-nodes),
    down to this many. Needs `nodes`."""
    resources: dict[Text, Positive] = {}
    """Ray's custom resources that each part needs, as in `{"accelerator_type:H100": 0.001}`."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if not self.size:
            raise ValueError("is empty. Give it 'gpus', or 'cpus' for a pool without GPUs.")
        if self.size % (self.nodes or 1):
            raise ValueError(f"{self.size} devices do not divide evenly over {self.nodes} nodes.")
        if (self.min_nodes or 0) > (self.nodes or 0):
            raise ValueError("'min_nodes' needs 'nodes', and cannot be above it.")
        return self

    @property
    def size(self) -> int:
        return self.gpus or self.cpus


class LearnerSettings(Section):
    """The recipe's settings for a group of data-parallel learners."""

    pool: Text | None = None
    """The name of its pool. By default, the only one."""
    workers: Count | None = None
    """By default one a GPU, or without GPUs one a node. Without pools, 1."""
    sequence_parallel: Count = 1
    """Workers that [share each pass](cluster.md#long-episodes), for episodes too long for one. It divides
    `workers`."""
    zero_stage: Literal[1, 2, 3] | None = None
    """DeepSpeed's ZeRO stage. By default, 2 for several workers."""
    offload_optimizer: bool = False
    """Keeps the optimiser's state in the host's memory. Needs a `zero_stage`."""
    offload_parameters: bool = False
    """Keeps the weights in the host's memory. Needs stage 3."""
    base_shards: Count | None = None
    """Ranks that share one copy of a frozen base, usually a node's GPUs. By default, all workers. Needs stage
    3."""
    deepspeed: dict[str, Any] = {}
    """Merged into DeepSpeed's config. Options that would change the gradient are refused."""

    @field_validator("deepspeed")
    @classmethod
    def _check_passed_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        zero = options.get("zero_optimization", {})
        if not isinstance(zero, dict):
            raise ValueError("'zero_optimization' should be a section of keys.")
        own = [key for key in options if key in _DEEPSPEED_OWN]
        own += [f"zero_optimization.{key}" for key in zero if _ZERO_OWN.match(str(key))]
        if own:
            raise ValueError(f"'{own[0]}' is set by rlhf, which could not keep its updates exact. Remove it.")
        return options

    @model_validator(mode="after")
    def _check_stage(self) -> Self:
        for key in ("offload_parameters", "base_shards"):
            if getattr(self, key) and self.zero_stage != 3:
                raise ValueError(f"'{key}' needs 'zero_stage: 3'.")
        for key in ("offload_optimizer", "deepspeed"):
            if getattr(self, key) and self.zero_stage is None:
                raise ValueError(f"'{key}' needs a 'zero_stage'.")
        return self


class GeneratorSettings(Section):
    """The recipe's settings for the replicas of the inference engine."""

    pool: Text | None = None
    """The name of its pool. By default, the learner's."""
    replicas: Count | None = None
    """By default as many as fit, or without GPUs one a node. Without pools, 1."""
    tensor_parallel: Count = 1
    """GPUs of each replica. Needs vLLM."""


class AgentWorkers(Section):
    """The recipe's settings for the processes that run agents outside the controller."""

    pool: Text | None = None
    """The name of their pool. By default, the learner's."""
    workers: Count = 1
    """How many processes."""


class ClusterSettings(Section):
    """The recipe's settings for devices and workers.

    See [Clusters](cluster.md). `--local` ignores this section.
    """

    pools: dict[Label, PoolSettings] = {}
    """Named sets of devices. Without any, this machine."""
    learner: LearnerSettings = LearnerSettings()
    """The workers that train the policy."""
    generator: GeneratorSettings = GeneratorSettings()
    """The workers that sample."""
    critic: LearnerSettings | None = None
    """Workers for a critic that is a model of its own; by default, as the learner's. Giving them makes a
    critic with `placement: auto` separate."""
    reference: LearnerSettings | None = None
    """Workers for a reference that is a model of its own; by default, as the learner's. Giving them makes a
    reference with `placement: auto` separate."""
    teacher: LearnerSettings | None = None
    """Workers for a teacher that is a model of its own; by default, as the learner's. Giving them makes a
    teacher with `placement: auto` separate."""
    reward: LearnerSettings | None = None
    """Workers for a reward model of its own; by default, as the learner's. Giving them makes a reward model
    with `placement: auto` separate."""
    agent: AgentWorkers | None = None
    """Processes that run the agents. Without them, agents run in the controller."""
    wait_seconds: Positive = 600
    """The longest wait for the pools."""
    weight_sync: Literal["direct", "object_store"] = "direct"
    """`direct` is a broadcast, or CUDA IPC on shared GPUs. `object_store` goes through the hosts and Ray."""
    bucket_mib: Positive = 256
    """The size of one part of a weight sync. A larger weight travels alone."""
    gpu_memory_gib: Positive | None = None
    """One GPU's memory, for the planner only. By default this machine's, or 80 in a pool."""

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        for name, role in self:
            if (pool := getattr(role, "pool", None)) is not None and pool not in self.pools:
                advice = suggest(pool, self.pools) if self.pools else "Add it under 'pools'."
                raise ValueError(f"{name}.pool: there is no pool '{pool}'. {advice}")
        if len(self.pools) > 1 and self.learner.pool is None:
            raise ValueError("there are several pools. Say which is the learner's with learner.pool.")
        return self
