"""Adds the estimate up for each device, and says what to change where it is too much."""

import math
from collections.abc import Iterator
from dataclasses import replace

import psutil
import torch

from rlhf.cluster.group import THIS_MACHINE
from rlhf.models.token_budget import CPU_TOKENS
from rlhf.training.layout import GENERATOR
from rlhf.training.memory.estimate import GIB, Part, Tokens, estimate
from rlhf.training.plan import Plan

# A process with torch and transformers loaded, Ray's own processes, and a CUDA context with its libraries.
_PROCESS_BYTES, _RAY_BYTES, _CONTEXT_BYTES = 0.5 * GIB, 0.7 * GIB, 1.0 * GIB
_USUAL_GPU_GIB = 80
_PHASES = ("generating", "learning")


def describe_memory(plan: Plan) -> list[str]:
    layout, stated = plan.layout, plan.layout.cluster.gpu_memory_gib
    lines = []
    for pool in dict.fromkeys(seats.pool for seats in layout.seats.values()):
        groups = [name for name, seats in layout.seats.items() if seats.pool == pool]
        gpu_bytes, device = None, "CPU memory"
        if layout.has_gpus(groups[0]) or (stated and pool == THIS_MACHINE):
            gpu_bytes, known = _gpu_bytes(stated, pool)
            device = f"each GPU of {gpu_bytes / GIB:.0f} GiB" + (
                "" if known else " (set cluster.gpu_memory_gib)"
            )
        where = pool if pool == THIS_MACHINE else f"the pool {pool}"
        parts = [part for part in estimate(plan, gpu_bytes) if part.group in groups]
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
    return [*_describe_batches(plan), *lines]


def peaks(plan: Plan, parts: list[Part], on_gpu: bool, local: bool = False) -> list[float]:
    """Of each phase, for the parts in one pool: on its fullest GPU, or on one node."""
    pools, copies = plan.layout.cluster.pools, {}
    for name, seats in plan.layout.seats.items():
        if any(part.group == name for part in parts):
            nodes = (pools[seats.pool].nodes or 1) if pools else 1
            copies[name] = 1 if on_gpu else math.ceil(seats.workers / nodes)
    overhead = len(copies) * _CONTEXT_BYTES if on_gpu else _PROCESS_BYTES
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
    held = sum(part.generating for part in parts if part.group == GENERATOR)
    if on_gpu and plan.layout.engine == "vllm" and held > plan.engine_spec.memory_share * room + 1:
        yield f"advice     vLLM's weights and one episode take {held / GIB:.1f} GiB, which is over its share."
        yield "           Raise cluster.generator.tensor_parallel or rollout.vllm.gpu_memory_utilization."


def _describe_batches(plan: Plan) -> Iterator[str]:
    recipe, seats, tokens = plan.recipe, plan.layout.seats, Tokens.of(plan)
    workers, episodes = seats[plan.placement.main.name].workers, recipe.rollout.episodes_per_step
    share = (recipe.train.minibatch_episodes or episodes) / episodes / workers
    in_pass = tokens.in_pass(recipe.train.microbatch_tokens or CPU_TOKENS, workers)
    own = math.ceil(tokens.in_step * share)
    yield f"batches    up to {tokens.in_step:,} tokens a step"
    yield f"           a learner's share of an update: {own:,} tokens"
    yield f"           its passes: {math.ceil(own / in_pass)}, of up to {in_pass:,} tokens"
    if recipe.train.microbatch_tokens is None and plan.layout.has_gpus(plan.placement.main.name):
        yield "           or fewer and larger ones, as far as the GPU's free memory allows"
    if GENERATOR in seats and not recipe.algorithm.is_offline:
        sampled = math.ceil(episodes / seats[GENERATOR].workers)
        yield f"           a generator's share of a step: {sampled} episodes"


def _gpu_bytes(stated_gib: float | None, pool: str) -> tuple[float, bool]:
    if stated_gib is None and pool == THIS_MACHINE:
        return torch.cuda.get_device_properties(0).total_memory, True
    return (stated_gib or _USUAL_GPU_GIB) * GIB, stated_gib is not None


def _row(name: str, *cells: float | str) -> str:
    texts = [cell if isinstance(cell, str) else f"{cell / GIB:.2f}" for cell in cells]
    return f"           {name:<34}" + "".join(f"{text:>12}" for text in texts)
