"""Drives the product through its outer surface, at its default settings, on the device without memory."""

import asyncio
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks.defaults import (
    default_recipe,
    make_engine,
    make_learner,
    policy_minibatch,
    useful_flops,
    wake_with_weights,
)
from benchmarks.roofline.cuda import estimated_gpu
from benchmarks.roofline.device import Device
from benchmarks.roofline.layers import repeating_one_layer
from benchmarks.roofline.prices import Timeline
from benchmarks.workload import Workload


@dataclass
class Estimate:
    """What some work would take."""

    work: float  # sampled tokens, or useful FLOPs
    timeline: Timeline
    peak_bytes: int = 0
    bookkeeping_seconds: float = 0  # measured on this processor, and not on the timeline

    @property
    def rate(self) -> float:
        return self.work / self.timeline.seconds

    @property
    def rate_with_bookkeeping(self) -> float:
        """If none of it overlaps with the device's work."""
        return self.work / (self.timeline.seconds + self.bookkeeping_seconds)


@contextmanager
def estimating(device: Device, work: float = 0) -> Iterator[Estimate]:
    """Of what is done inside, from an idle device."""
    estimate = Estimate(work, Timeline())
    device.timeline, device.peak = estimate.timeline, device.allocated
    gc.collect()
    gc.freeze()  # our own objects would slow the product's collections
    start = time.thread_time() - device.stopwatch.seconds
    try:
        yield estimate
    finally:
        gc.unfreeze()
    estimate.bookkeeping_seconds = time.thread_time() - device.stopwatch.seconds - start
    estimate.peak_bytes, device.timeline = device.peak, Timeline()


def estimate_update(model: str, workload: Workload) -> Estimate:
    """Of one GRPO update, from the episodes to the optimiser's step."""
    minibatch = policy_minibatch(recipe := default_recipe(model), workload)
    with estimated_gpu() as device, repeating_one_layer(device):
        learner = make_learner(recipe)
        with estimating(device, useful_flops(learner.backbone.model, workload)) as estimate:
            learner.update("policy", minibatch, recipe.train.learning_rate)
    return estimate


def estimate_decoding(model: str, workload: Workload) -> Estimate:
    """Of a run's second step, prefill included, by an engine that is colocated with a learner."""
    recipe = default_recipe(model)
    with estimated_gpu() as device, repeating_one_layer(device):
        learner = make_learner(recipe)
        engine = make_engine(recipe, learner, workload)

        async def step(version: int) -> Estimate:
            await wake_with_weights(engine, learner, version)
            with estimating(device, sum(workload.reply_lengths)) as estimate:
                await workload.generate(engine, seed=version)
            await engine.sleep()
            return estimate

        asyncio.run(step(1))
        return asyncio.run(step(2))
