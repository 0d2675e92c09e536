"""What one worker of each group holds while the run generates, and while it learns."""

import math
from dataclasses import dataclass

from rlhf.generation.interface import VLLM_CPU_CACHE_BYTES, EngineSpec
from rlhf.learning.zero.config import BUCKET_VALUES
from rlhf.models.products import is_amd
from rlhf.models.role import RoleSpec
from rlhf.models.sizes import Sizes, value_bytes
from rlhf.models.token_budget import CPU_TOKENS
from rlhf.recipe.cluster import LearnerSettings
from rlhf.training.layout import GENERATOR
from rlhf.training.placement import reward_role
from rlhf.training.plan import Plan
from rlhf.training.workloads import Workload

GIB = 2**30


@dataclass(frozen=True)
class Part:
    group: str
    name: str
    generating: float  # bytes on one device
    learning: float
    fix: str  # the setting that shrinks it
    passing: bool = False  # held only while its own group runs, and groups run one after the other
    on_host: float = 0  # bytes that leave a GPU for the host's memory, for some or all of the time


@dataclass(frozen=True)
class Tokens:
    """If every reply is as long as it may be."""

    longest: int  # episode
    in_step: int  # with each prompt counted once

    @classmethod
    def of(cls, plan: Plan) -> "Tokens":
        rollout = plan.recipe.rollout
        if isinstance(plan.training, Workload):
            prompts = [len(prompt.token_ids) for prompt in plan.training.prompts.sample]
            longest = min(
                plan.training.prompts.longest + rollout.max_new_tokens, rollout.max_episode_tokens or math.inf
            )
            groups = [length + rollout.samples_per_prompt * rollout.max_new_tokens for length in prompts]
        else:
            groups = [sum(len(each.inputs[0]) for each in row.as_group(0)) for row in plan.training.rows]
            longest = max(groups)
        return cls(int(longest), rollout.prompts_per_step * sum(groups) // len(groups))

    def in_pass(self, budget: int, workers: int) -> int:
        return max(min(budget, self.in_step // workers), self.longest)


def estimate(plan: Plan, gpu_bytes: float | None) -> list[Part]:
    """For GPUs of that size, or for a CPU."""
    placement, tokens, on_gpu = plan.placement, Tokens.of(plan), gpu_bytes is not None
    parts = []
    for specs in (placement.shared, *([each] for each in placement.separate)):
        parts += _learner(plan, specs, Sizes.of(specs[0].model), tokens, on_gpu)
    for reward in placement.classifiers:
        spec = RoleSpec(reward_role(reward), reward.model.model_copy(update={"lora": None}), ("score",))
        parts += _learner(plan, [spec], Sizes.of(spec.model, is_classifier=True), tokens, on_gpu)
    if plan.generates:
        sizes, on_vllm = Sizes.of(placement.main.model), plan.layout.engine == "vllm"
        parts += (
            _vllm(plan.engine_spec, sizes, gpu_bytes) if on_vllm else _native(plan, sizes, tokens, on_gpu)
        )
    return parts


def _learner(plan: Plan, specs: list[RoleSpec], sizes: Sizes, tokens: Tokens, on_gpu: bool) -> list[Part]:
    first, layout, train = specs[0], plan.layout, plan.recipe.train
    group, each = first.name, value_bytes(first.model, on_gpu)
    zero, workers = layout.zero.get(group, LearnerSettings()), layout.seats[group].workers
    stage, section = zero.zero_stage or 0, f"cluster.{layout.sections[group]}"
    is_whole = first.training is not None and first.model.lora is None
    trained = sizes.weights if is_whole else sizes.adapter * sum(spec.training is not None for spec in specs)

    base = sizes.weight_bytes(first.model, on_gpu) / ((zero.base_shards or workers) if stage == 3 else 1)
    adapters = 0 if is_whole else sum(bool(spec.training) or spec.model != first.model for spec in specs)
    moved = base if zero.offload_parameters and on_gpu else 0
    weights = base - moved + 4 * sizes.adapter * adapters
    fix = f"{section}.offload_parameters: true, or more workers" if stage == 3 else f"{section}.zero_stage: 3"
    if workers == 1 and not is_whole:
        fix = f"model.quantization: 4bit, or more {section}.workers with zero_stage: 3"
    parts = [Part(group, "weights", weights, weights, fix, on_host=moved)]

    if trained:
        gradients, moments = 4 * trained / (workers if stage >= 2 else 1), 8 * trained / workers
        masters = 4 * trained / workers if (is_whole and each == 2) or stage in (1, 2) else 0
        awake = resting = total = gradients + masters + moments
        if on_gpu and zero.offload_optimizer:
            awake = resting = gradients if stage == 1 else 0
        elif (
            on_gpu
            and layout.takes_turns
            and layout.shares_generators_pool(group)
            and not (stage == 1 and is_whole and each == 2)
        ):
            resting -= moments
        fix = f"{section}.{'' if stage else 'zero_stage: 2 with '}offload_optimizer: true, or a smaller lora"
        parts.append(Part(group, "optimiser", resting, awake, fix, on_host=total - resting))

    # An automatic budget grows only into memory that is free, so a small one says whether the run fits.
    count = tokens.in_pass(train.microbatch_tokens or CPU_TOKENS, workers)
    passing = sizes.pass_bytes(count, specs, train.activation_checkpointing, stage == 3, on_gpu)
    passing += 2 * 4 * min(BUCKET_VALUES, trained) if stage else 0
    fix = "a lower train.microbatch_tokens" if count > tokens.longest else "shorter episodes"
    fix = fix if train.activation_checkpointing or not trained else "train.activation_checkpointing: true"
    return [*parts, Part(group, "activations", 0, passing, fix, passing=True)]


def _vllm(spec: EngineSpec, sizes: Sizes, gpu_bytes: float | None) -> list[Part]:
    model, on_gpu = spec.policy.model, gpu_bytes is not None
    weights = (sizes.weight_bytes(model, on_gpu) + 4 * sizes.adapter) / spec.tensor_parallel
    least = spec.longest_episode * sizes.cached_per_token * value_bytes(model, on_gpu) / spec.tensor_parallel
    cache = max(least, spec.memory_share * gpu_bytes - weights) if gpu_bytes else VLLM_CPU_CACHE_BYTES
    awake, fix = not (spec.takes_turns and on_gpu), "a higher cluster.generator.tensor_parallel"
    return [
        Part(GENERATOR, "weights", weights, awake * weights, fix, on_host=(not awake) * weights),
        Part(GENERATOR, "cache", cache, awake * cache, "a lower rollout.vllm.gpu_memory_utilization"),
    ]


def _native(plan: Plan, sizes: Sizes, tokens: Tokens, on_gpu: bool) -> list[Part]:
    rollout, policy = plan.recipe.rollout, plan.placement.main
    group, each = policy.name if rollout.one_copy else GENERATOR, value_bytes(policy.model, on_gpu)
    # A CPU pays only for the pages that are written.
    written = math.inf if on_gpu else tokens.in_step // plan.layout.seats[group].workers
    held = min(rollout.longest_native_episode, written) * (sizes.cached_per_token + sizes.width) * each
    # CUDA graphs hold the cache's addresses, so it is freed only when the engine sleeps.
    stays = on_gpu and policy.model.fast_paths and (rollout.one_copy or not plan.layout.takes_turns)
    cache = Part(group, "cache", held, stays * held, "a lower rollout.cache_tokens")
    if rollout.one_copy:
        return [cache]
    weights = sizes.weight_bytes(policy.model, on_gpu) + 4 * sizes.adapter
    if each == 4 and policy.model.fast_paths and not (on_gpu or policy.model.quantization):
        weights += 4 * (sizes.linear + is_amd() * sizes.vocabulary * sizes.width)  # the packed copy
    return [Part(group, "weights", weights, weights, "rollout.one_copy: true, or a pool of its own"), cache]
