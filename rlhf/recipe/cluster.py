"""The recipe's `cluster` section: pools of devices, and the workers that each role has in them."""

import re
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from rlhf.errors import suggest
from rlhf.recipe.section import Count, Label, Positive, Section, Text, Whole

ROLE_SECTIONS = ("learner", "generator", "critic", "reference", "reward", "agent")
# Each of these would change the gradient, or is set from another key of the recipe.
_DEEPSPEED_OWN = {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("managed_gradient_accumulation", "prescale_gradients", "gradient_predivide_factor"),
    *("gradient_clipping", "optimizer", "scheduler", "fp16", "bf16", "amp", "torch_autocast", "data_types"),
    *("tensor_parallel", "pipeline", "sequence_parallel_size", "expert_parallel", "hybrid_engine"),
}
_ZERO_OWN = re.compile("stage$|offload_|cpu_offload|zero_quantized|zenflow|reflow|compute_grad_norm")


class PoolSettings(Section):
    gpus: Whole = 0
    cpus: Whole = 0
    nodes: Count | None = None
    resources: dict[Text, Positive] = {}  # of Ray's, on each of its nodes

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if not self.size:
            raise ValueError("is empty. Give it 'gpus', or 'cpus' for a pool without GPUs.")
        if self.size % (self.nodes or 1):
            raise ValueError(f"{self.size} devices do not divide evenly over {self.nodes} nodes.")
        return self

    @property
    def size(self) -> int:
        return self.gpus or self.cpus


class LearnerSettings(Section):
    pool: Text | None = None
    workers: Count | None = None
    zero_stage: Literal[1, 2, 3] | None = None
    offload_optimizer: bool = False
    offload_parameters: bool = False
    base_shards: Count | None = None
    deepspeed: dict[str, Any] = {}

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
    pool: Text | None = None
    replicas: Count | None = None
    tensor_parallel: Count = 1


class AgentWorkers(Section):
    pool: Text | None = None
    workers: Count = 1


class ClusterSettings(Section):
    pools: dict[Label, PoolSettings] = {}
    learner: LearnerSettings = LearnerSettings()
    generator: GeneratorSettings = GeneratorSettings()
    critic: LearnerSettings | None = None
    reference: LearnerSettings | None = None
    reward: LearnerSettings | None = None
    agent: AgentWorkers | None = None
    wait_seconds: Positive = 600
    bucket_mib: Positive = 256
    gpu_memory_gib: Positive | None = None

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        for name in ROLE_SECTIONS:
            role = getattr(self, name)
            if role is not None and role.pool is not None and role.pool not in self.pools:
                advice = suggest(role.pool, self.pools) if self.pools else "Add it under 'pools'."
                raise ValueError(f"{name}.pool: there is no pool '{role.pool}'. {advice}")
        if len(self.pools) > 1 and self.learner.pool is None:
            raise ValueError("there are several pools. Say which is the learner's with learner.pool.")
        return self
