"""Measures `policy/logprob_gap` while streaming, when a batch may have no token from the present weights."""

import asyncio
import time
from dataclasses import dataclass

import numpy as np

from rlhf.episode import Context, Episode, Floats
from rlhf.tracking.metrics import Metrics
from rlhf.training.remote_role import RemoteRole
from rlhf.training.rollouts import probed_places
from rlhf.training.stream import Stream


@dataclass
class GapProbe:
    """Compares sampler and learner on one text, without either waiting for the other.

    The learner reads its whole distributions before it updates. The sampler draws its tokens meanwhile.
    """

    distributions: Floats
    sampling: asyncio.Task[Episode | None]

    @classmethod
    async def start(cls, stream: Stream, policy: RemoteRole, text: Context, step: int) -> "GapProbe":
        """Reads the learner's side, and starts the sampler's. Call it before the step's first update."""
        (distributions,) = await policy.read([probed_places(text)], "distributions")
        rollouts, temperature = stream.rollouts, stream.curriculum.workload.sampling.temperature
        catch_ups = rollouts.weight_sync.catch_ups

        async def sample() -> Episode | None:
            """A generator that was replaced meanwhile may hold weights from the middle of this step."""
            sampled = await rollouts.probe(text, temperature, step)
            return sampled if rollouts.weight_sync.catch_ups == catch_ups else None

        return cls(distributions, asyncio.create_task(sample()))

    async def metrics(self) -> Metrics:
        """Waits for the sampler's tokens, and returns the gap. Call it before the next weight sync."""
        start = time.perf_counter()
        if (sampled := await self.sampling) is None:
            return {}
        logprobs = self.distributions[np.arange(sampled.action_count), sampled.action_ids]
        gap = float(np.abs(logprobs - sampled.sampler_logprobs).mean())
        return {"policy/logprob_gap": gap, "time/probe": time.perf_counter() - start}

    async def cancel(self) -> None:
        """Abandons the sampler's part."""
        self.sampling.cancel()
        await asyncio.gather(self.sampling, return_exceptions=True)
