"""SIMULATED workers. They hold no model and compute nothing, but take and return arrays of the real size.

They are real Ray actors, and a simulated engine sits inside the real `Generator`.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from rlhf.algorithms.objective import Minibatch
from rlhf.cluster.group import ResourceSpec
from rlhf.episode import Episode, Floats, Reply
from rlhf.generation.generator import Generator
from rlhf.generation.interface import EngineSpec, Request
from rlhf.learning.learner import Summary, Update
from rlhf.models.description import describe_model
from rlhf.models.transfer.links import Link, LinkFailed
from rlhf.models.weights import Weights

_LOGPROB = -1.5


class SimulatedEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self.tokenizer, self._version = describe_model(spec.policy.model).tokenizer, 0
        self._one_at_a_time = asyncio.Lock()

    async def connect(self, link: Link) -> list[str]:
        raise LinkFailed("the workers are SIMULATED")

    async def generate(self, request: Request) -> Reply:
        async with self._one_at_a_time:  # so that replies trickle back, as real ones do
            await asyncio.sleep(0)
        count = request.sampling.max_new_tokens
        tokens = np.random.default_rng(request.seed).integers(1000, 10_000, count, dtype=np.int32)
        return Reply(
            tokens, np.full(count, _LOGPROB, np.float32), np.full(count, self._version, np.int32), "stop"
        )

    async def load_weights(self, bucket: Weights) -> None:
        self._version = bucket.version

    async def sleep(self, keep_weights: bool = True) -> None:
        pass

    clear_cache = wake = sleep

    def close(self) -> None:
        pass


class SimulatedLearner:
    def summary(self) -> Summary:
        return Summary("nothing (SIMULATED)", "float32", 0, 0, None)

    def starting_points(self) -> dict[str, str]:
        return {}

    usage = starting_points

    def forward_only(self, role: str, episodes: list[Episode], output: str) -> list[Floats]:
        rows = (10_000,) if output == "distributions" else ()
        return [np.full((episode.action_count, *rows), _LOGPROB, np.float32) for episode in episodes]

    def update(self, role: str, minibatch: Minibatch, learning_rate: float) -> Update:
        logprobs = (
            self.forward_only(role, minibatch.episodes, "logprobs") if "logprobs" in minibatch.reads else []
        )
        return Update({f"{role}/loss": (0.0, 1)}, logprobs, 1.0)

    def buckets(self, role: str, max_bytes: int) -> list[list[str]]:
        return [["adapter"]]

    def weights(self, role: str, version: int, *_: object) -> Weights:
        return Weights.of({"adapter": torch.zeros(40_000_000)}, version)  # rank 16 on 7B

    def invite(self, *_: object) -> Link:
        raise LinkFailed("the workers are SIMULATED")

    def sleep(self, *_: object) -> None:
        pass

    wake = save_state = sleep


@dataclass(eq=False)
class _Redirected:
    """Sends a call that is meant for a `Learner` to the simulated one's method of that name."""

    real: Any

    @cached_property
    def members(self) -> list["_Redirected"]:
        return list(map(_Redirected, self.real.members))

    async def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await self.real.call(getattr(SimulatedLearner, method.__name__), *args, **kwargs)

    async def hold(self, method: Callable[..., Any], *args: Any) -> Any:
        return await self.real.hold(getattr(SimulatedLearner, method.__name__), *args)


@dataclass
class SimulatedRuntime:
    real: Any

    async def start(self, name: str, resources: ResourceSpec, role: Callable[..., Any], *args: Any) -> Any:
        if name == "generator":
            return await self.real.start(name, resources, partial(_generator, *args))
        return _Redirected(await self.real.start(name, resources, SimulatedLearner))


def _generator(spec: EngineSpec) -> Generator:
    return Generator(SimulatedEngine(spec))
