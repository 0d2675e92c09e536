"""Estimates what each device holds while the run generates and learns, and says what to change."""

import math
from collections.abc import Iterator
from dataclasses import replace

import psutil

from rlhf.cluster.group import THIS_MACHINE
from rlhf.generation.interface import VLLM_WORKING_BYTES, EngineSpec
from rlhf.generation.native.cache_size import AutomaticCache, running_within
from rlhf.generation.native.state_scheduler import ROWS_PER_SAMPLE
from rlhf.models.kernels.products import is_amd
from rlhf.models.sizes import value_bytes
from rlhf.planning.device_placement import GENERATOR
from rlhf.planning.memory.learners import CONTEXT_BYTES, GIB, Part
from rlhf.planning.memory.vllm_needs import gpu_size
from rlhf.planning.plan import Plan
from rlhf.recipe.rollout import DEFAULT_CACHE_TOKENS

# A process with torch and transformers loaded, and Ray's own processes.
_PROCESS_BYTES, _RAY_BYTES = 0.5 * GIB, 0.7 * GIB
_CHECKPOINT_BYTES = 12  # for each trained value: itself and Adam's two moments, in fp32
_PHASES = ("generating", "learning")


def estimate(plan: Plan, pool: str, gpu_bytes: float | None) -> tuple[list[Part], float | None]:
    """What a pool holds, on GPUs of that size or on CPUs, and what a GPU then has free for a pass.

    Automatic sizes are settled in the run's own order: weights, then the KV cache, then the passes.
    """
    placement, on_gpu = plan.placement, gpu_bytes is not None
    groups = [name for name, resources in placement.resources.items() if resources.pool == pool]
    learners = [each for each in plan.learner_memory if each.group in groups]
    parts = [part for each in learners for part in each.held(on_gpu)]
    room = gpu_bytes and gpu_bytes - len(groups) * CONTEXT_BYTES

    sampler = plan.assignment.main.name if plan.recipe.rollout.one_copy else GENERATOR
    if plan.generates and sampler in groups and placement.engine == "vllm":
        parts += _vllm(plan.engine_spec, gpu_bytes, plan.sync.is_complete and plan.sync.is_direct)
    elif plan.generates and sampler in groups:
        parts += _native_weights(plan, on_gpu) if sampler == GENERATOR else []
        parts.append(_native_cache(plan, sampler, room and room - sum(part.generating for part in parts)))

    overlaps = bool(plan.recipe.rollout.max_staleness)
    free = room and room - sum(max(part.learning, overlaps * part.generating) for part in parts)
    parts += [each.passing(free) for each in learners]
    return sorted(parts, key=lambda part: groups.index(part.group)), free


def _vllm(spec: EngineSpec, gpu_bytes: float | None, is_refilled: bool) -> list[Part]:
    weights, least = spec.needs.weights, spec.longest_episode * spec.needs.per_token
    cache = max(least, spec.vllm_cache_bytes(gpu_bytes)) + (VLLM_WORKING_BYTES if gpu_bytes else 0)
    awake, fix = not (spec.alternates and gpu_bytes), "a higher cluster.generator.tensor_parallel"
    return [
        Part(
            GENERATOR,
            "weights",
            weights,
            awake * weights,
            fix,
            on_host=(not (awake or is_refilled)) * weights,
        ),
        Part(GENERATOR, "cache", cache, awake * cache, "a lower rollout.vllm.gpu_memory_utilization"),
    ]


def _native_weights(plan: Plan, on_gpu: bool) -> list[Part]:
    model, sizes = plan.assignment.main.model, plan.learner_memory[0].sizes
    weights = sizes.weight_bytes(model, on_gpu) + 4 * sizes.adapter
    own = 4 * sizes.adapter if model.lora and not model.quantization else weights  # the rest is the learner's
    fix = "rollout.one_copy: true, or a pool of its own"
    parts = [Part(GENERATOR, "weights", weights, weights, fix, if_local=(own, own))]
    if value_bytes(model, on_gpu) == 4 and model.fast_paths and not (on_gpu or model.quantization):
        head = 4 * is_amd() * sizes.vocabulary * sizes.width
        packed = 4 * sizes.linear + head  # a learner in the same process reuses its memory
        parts.append(Part(GENERATOR, "packed layers", packed, packed, fix, if_local=(packed, head)))
    return parts


def _native_cache(plan: Plan, group: str, free_gpu_bytes: float | None) -> Part:
    """It is freed when a rollout ends."""
    rollout = plan.recipe.rollout
    resources = plan.placement.resources[group]
    policy = plan.learner_memory[0]
    each = value_bytes(plan.assignment.main.model, on_gpu=free_gpu_bytes is not None)
    token_bytes = (policy.sizes.cached_per_token + policy.sizes.width) * each
    sample_bytes = 4 * ROWS_PER_SAMPLE * policy.sizes.state
    if free_gpu_bytes is None:  # a CPU pays only for the pages that are written
        running = min(rollout.max_running, rollout.episodes_per_step)
        tokens = min(rollout.cache_tokens or DEFAULT_CACHE_TOKENS, policy.tokens.in_step // resources.workers)
    else:
        running = running_within(free_gpu_bytes, sample_bytes, rollout.max_running)
        automatic = AutomaticCache(plan.engine_spec.longest_episode, resources.overlaps)
        left = free_gpu_bytes - running * sample_bytes
        tokens = rollout.cache_tokens or automatic.within(left, token_bytes, running)
    size = tokens * token_bytes + running * sample_bytes
    return Part(group, "cache", size, 0, "a lower rollout.cache_tokens")


def describe_memory(plan: Plan) -> list[str]:
    """The planner's lines in `rlhf check`."""
    placement, lines, batches = plan.placement, list[str](), list[str]()
    for pool in dict.fromkeys(resources.pool for resources in placement.resources.values()):
        groups = [name for name, resources in placement.resources.items() if resources.pool == pool]
        gpu_bytes, known = gpu_size(placement, groups[0])
        device = f"each GPU of {gpu_bytes / GIB:.0f} GiB" if gpu_bytes else "CPU memory"
        device += "" if known else " (set cluster.gpu_memory_gib)"
        where = pool if pool == THIS_MACHINE else f"the pool {pool}"
        parts, free = estimate(plan, pool, gpu_bytes)
        batches += _describe_batches(plan, free) if plan.assignment.main.name in groups else []
        lines += [f"memory     estimated GiB, in {device} of {where}", _row("each worker", *_PHASES)]
        lines += [_row(f"{part.group} {part.name}", part.generating, part.learning) for part in parts]
        totals = peaks(plan, parts, on_gpu=gpu_bytes is not None)
        lines.append(_row("in all, with overheads", *totals))
        if gpu_bytes is None and plan.recipe.cluster is None:
            lines.append(_row("the same with --local", *peaks(plan, parts, on_gpu=False, local=True)))
        if (moved := sum(part.on_host for part in parts) / GIB) >= 1:
            lines.append(f"           and about {moved:.0f} GiB of the host's memory for each GPU")
        room = gpu_bytes or (psutil.virtual_memory().total if pool == THIS_MACHINE else math.inf)
        lines += _advise(plan, parts, totals, room, gpu_bytes is not None)
    return [*batches, *lines, *_describe_disk(plan)]


def peaks(plan: Plan, parts: list[Part], on_gpu: bool, local: bool = False) -> list[float]:
    """The peak bytes of each phase, for the parts in one pool: on its fullest GPU, or on one node."""
    pools, copies = plan.placement.cluster.pools, {}
    for name, resources in plan.placement.resources.items():
        if any(part.group == name for part in parts):
            nodes = (pools[resources.pool].nodes or 1) if pools else 1
            copies[name] = 1 if on_gpu else math.ceil(resources.workers / nodes)
    overhead = len(copies) * CONTEXT_BYTES if on_gpu else _PROCESS_BYTES
    overhead += 0 if on_gpu or local else _RAY_BYTES + _PROCESS_BYTES * sum(copies.values())
    if local:
        parts = [
            replace(e, generating=e.if_local[0], learning=e.if_local[1]) if e.if_local else e for e in parts
        ]
    if plan.recipe.rollout.max_staleness:  # both phases go on at once
        most = [max(each.generating, each.learning) for each in parts]
        parts = [replace(each, generating=n, learning=n) for each, n in zip(parts, most, strict=True)]
    totals = []
    for phase in _PHASES:
        lasting = sum(getattr(part, phase) * copies[part.group] for part in parts if not part.passing)
        # Groups on one GPU give their cache back after each call. On a CPU, a process keeps what it has used.
        passing = [getattr(part, phase) * copies[part.group] for part in parts if part.passing] or [0]
        totals.append(overhead + lasting + (max(passing) if local or on_gpu else sum(passing)))
    return totals


def _advise(plan: Plan, parts: list[Part], totals: list[float], room: float, on_gpu: bool) -> Iterator[str]:
    for phase, total in zip(_PHASES, totals, strict=True):
        if total > room:
            largest = sorted(parts, key=lambda part: -getattr(part, phase))[:2]
            yield f"advice     {phase} will not fit: it needs about {total / GIB:.1f} GiB of {room / GIB:.1f}"
            yield from (f"           For the {part.group}'s {part.name}, try {part.fix}." for part in largest)
    has_vllm = plan.placement.engine == "vllm" and any(part.group == GENERATOR for part in parts)
    if on_gpu and has_vllm and not plan.engine_spec.vllm_fits(room):
        least = plan.engine_spec.least_vllm_bytes / GIB
        yield f"advice     vLLM's weights and one episode take {least:.1f} GiB, which is over its share."
        yield "           Raise cluster.generator.tensor_parallel or rollout.vllm.gpu_memory_utilization,"
        yield "           or lower rollout.max_episode_tokens."


def _describe_batches(plan: Plan, free_gpu_bytes: float | None) -> Iterator[str]:
    recipe, resources, learner = plan.recipe, plan.placement.resources, plan.learner_memory[0]
    workers, episodes = resources[learner.group].workers, recipe.rollout.episodes_per_step
    share = (recipe.train.minibatch_episodes or episodes) / episodes / workers
    in_step, in_pass = learner.tokens.in_step, learner.tokens_in_pass(free_gpu_bytes)
    own = math.ceil(in_step * share)
    yield f"batches    up to {in_step:,} tokens a step"
    yield f"           a learner's share of an update: {own:,} tokens"
    yield f"           its passes: {math.ceil(own / in_pass)}, of up to {in_pass:,} tokens"
    if GENERATOR in resources and not recipe.algorithm.is_offline:
        sampled = math.ceil(episodes / resources[GENERATOR].workers)
        yield f"           a generator's share of a step: {sampled} episodes"


def _describe_disk(plan: Plan) -> Iterator[str]:
    """An old checkpoint goes only once the new one is whole, so one more exists than is kept."""
    train = plan.recipe.train
    saved = math.ceil(train.steps / (train.checkpoint_every or train.steps))
    kept = train.keep_checkpoints + train.keep_best if train.keep_checkpoints else math.inf
    count = kept + 1 if train.checkpoint_minutes and train.keep_checkpoints else min(saved, kept + 1)
    each = _CHECKPOINT_BYTES * sum(learner.trained for learner in plan.learner_memory) / GIB
    if count * each >= 1:
        yield f"disk       {count} checkpoints at once, of {each:.1f} GiB each: {count * each:.0f} GiB"


def _row(name: str, *cells: float | str) -> str:
    texts = [cell if isinstance(cell, str) else f"{cell / GIB:.2f}" for cell in cells]
    return f"           {name:<34}" + "".join(f"{text:>12}" for text in texts)
