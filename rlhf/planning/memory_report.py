"""Adds the estimate up for each device, and says what to change where it is too much."""

import math
from collections.abc import Iterator
from dataclasses import replace

import psutil

from rlhf.cluster.group import THIS_MACHINE
from rlhf.planning.device_placement import GENERATOR
from rlhf.planning.memory.learners import CONTEXT_BYTES, GIB, Part
from rlhf.planning.memory.vllm_needs import gpu_size
from rlhf.planning.memory_estimate import estimate
from rlhf.planning.plan import Plan

# A process with torch and transformers loaded, and Ray's own processes.
_PROCESS_BYTES, _RAY_BYTES = 0.5 * GIB, 0.7 * GIB
_CHECKPOINT_BYTES = 12  # for each trained value: itself and Adam's two moments, in fp32
_PHASES = ("generating", "learning")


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
    """Of each phase, for the parts in one pool: on its fullest GPU, or on one node."""
    pools, copies = plan.placement.cluster.pools, {}
    for name, resources in plan.placement.resources.items():
        if any(part.group == name for part in parts):
            nodes = (pools[resources.pool].nodes or 1) if pools else 1
            copies[name] = 1 if on_gpu else math.ceil(resources.workers / nodes)
    overhead = len(copies) * CONTEXT_BYTES if on_gpu else _PROCESS_BYTES
    overhead += 0 if on_gpu or local else _RAY_BYTES + _PROCESS_BYTES * sum(copies.values())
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
