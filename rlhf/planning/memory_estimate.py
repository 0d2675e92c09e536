"""What one worker of each group holds while the run generates, and while it learns."""

from rlhf.generation.interface import VLLM_WORKING_BYTES, EngineSpec
from rlhf.generation.native.cache_size import AutomaticCache
from rlhf.models.kernels.products import is_amd
from rlhf.models.sizes import value_bytes
from rlhf.planning.device_placement import GENERATOR
from rlhf.planning.memory.learners import CONTEXT_BYTES, Part
from rlhf.planning.plan import Plan
from rlhf.recipe.rollout import DEFAULT_CACHE_TOKENS


def estimate(plan: Plan, pool: str, gpu_bytes: float | None) -> tuple[list[Part], float | None]:
    """For a pool with GPUs of that size, or with CPUs. Also returns what a GPU has free for a pass.

    Automatic sizes are settled in the run's own order: weights, then the KV cache, then the passes.
    """
    placement, on_gpu = plan.placement, gpu_bytes is not None
    groups = [name for name, resources in placement.resources.items() if resources.pool == pool]
    learners = [each for each in plan.learner_memory if each.group in groups]
    parts = [part for each in learners for part in each.held(on_gpu)]
    room = gpu_bytes and gpu_bytes - len(groups) * CONTEXT_BYTES

    sampler = plan.assignment.main.name if plan.recipe.rollout.one_copy else GENERATOR
    if plan.generates and sampler in groups and placement.engine == "vllm":
        parts += _vllm(plan.engine_spec, gpu_bytes)
    elif plan.generates and sampler in groups:
        parts += _native_weights(plan, on_gpu) if sampler == GENERATOR else []
        parts.append(_native_cache(plan, sampler, room and room - sum(part.generating for part in parts)))

    overlaps = bool(plan.recipe.rollout.max_staleness)
    free = room and room - sum(max(part.learning, overlaps * part.generating) for part in parts)
    parts += [each.passing(free) for each in learners]
    return sorted(parts, key=lambda part: groups.index(part.group)), free


def _vllm(spec: EngineSpec, gpu_bytes: float | None) -> list[Part]:
    weights, least = spec.needs.weights, spec.longest_episode * spec.needs.per_token
    cache = max(least, spec.vllm_cache_bytes(gpu_bytes)) + (VLLM_WORKING_BYTES if gpu_bytes else 0)
    awake, fix = not (spec.alternates and gpu_bytes), "a higher cluster.generator.tensor_parallel"
    return [
        Part(GENERATOR, "weights", weights, awake * weights, fix, on_host=(not awake) * weights),
        Part(GENERATOR, "cache", cache, awake * cache, "a lower rollout.vllm.gpu_memory_utilization"),
    ]


def _native_weights(plan: Plan, on_gpu: bool) -> list[Part]:
    model, sizes = plan.assignment.main.model, plan.learner_memory[0].sizes
    weights = sizes.weight_bytes(model, on_gpu) + 4 * sizes.adapter
    if value_bytes(model, on_gpu) == 4 and model.fast_paths and not (on_gpu or model.quantization):
        weights += 4 * (sizes.linear + is_amd() * sizes.vocabulary * sizes.width)  # the packed copy
    return [Part(GENERATOR, "weights", weights, weights, "rollout.one_copy: true, or a pool of its own")]


def _native_cache(plan: Plan, group: str, free_gpu_bytes: float | None) -> Part:
    """It is freed when a rollout ends."""
    rollout = plan.recipe.rollout
    resources = plan.placement.resources[group]
    policy = plan.learner_memory[0]
    each = value_bytes(plan.assignment.main.model, on_gpu=free_gpu_bytes is not None)
    token_bytes = (policy.sizes.cached_per_token + policy.sizes.width) * each
    if free_gpu_bytes is None:  # a CPU pays only for the pages that are written
        tokens = min(rollout.cache_tokens or DEFAULT_CACHE_TOKENS, policy.tokens.in_step // resources.workers)
    else:
        automatic = AutomaticCache(plan.engine_spec.longest_episode, resources.overlaps)
        tokens = rollout.cache_tokens or automatic.within(free_gpu_bytes, token_bytes, rollout.max_running)
    return Part(group, "cache", tokens * token_bytes, 0, "a lower rollout.cache_tokens")
