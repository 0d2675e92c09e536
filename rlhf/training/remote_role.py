"""One role, as the controller calls it: a batch is split over its workers, and the results are joined."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from rlhf.algorithms.objective import Minibatch, Output
from rlhf.algorithms.schedules import learning_rate
from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.group import WorkerGroup
from rlhf.data.chat import Renderer
from rlhf.episode import Episode, Floats
from rlhf.learning.learner import Learner, Update
from rlhf.learning.partition import partition_batch
from rlhf.learning.serialization import ToRead, ToTrain
from rlhf.models.role import RoleSpec
from rlhf.rewards.classifier import Classifier

Worker = TypeVar("Worker")
Value = TypeVar("Value")
_Annotation = Literal["old_logprobs", "reference_logprobs", "values"]


@dataclass(frozen=True)
class RemoteRole:
    """The controller's handle on a role, which splits each batch over its data-parallel workers."""

    workers: WorkerGroup[Learner]
    spec: RoleSpec
    colocation: ColocationScheduler = field(default_factory=ColocationScheduler)

    async def read(self, episodes: list[Episode], output: Output) -> list[Floats]:
        name = self.spec.name
        return await _for_each(
            episodes,
            self.workers,
            self.colocation,
            lambda one, share: one.call(Learner.forward_only, name, share, output),
        )

    async def annotate(self, episodes: list[Episode], output: Output, name: _Annotation) -> None:
        for episode, row in zip(episodes, await self.read(episodes, output), strict=True):
            setattr(episode, name, row)

    async def gap(self, episode: Episode) -> float:
        """By how much its log-probabilities differ from the sampler's, per token."""
        (logprobs,) = await self.read([episode], "logprobs")
        return float(np.abs(logprobs - episode.sampler_logprobs).mean())

    async def scores(self, episodes: list[Episode]) -> list[float]:
        return [float(score[0]) for score in await self.read(episodes, "score")]

    async def measure(self, minibatch: Minibatch) -> Update:
        return await self._run(minibatch, lambda one, share: one.call(Learner.measure, self.spec.name, share))

    async def update(self, minibatch: Minibatch, step: int) -> Update:
        name, rate = self.spec.name, self.learning_rate(step)
        return await self._run(minibatch, lambda one, share: one.call(Learner.update, name, share, rate))

    async def save_model(self, folder: Path, renderer: Renderer) -> None:
        templating = renderer.saved_template, renderer.template_kwargs
        await self.colocation.learn(
            lambda: self.workers.call(Learner.save_model, self.spec.name, folder, *templating)
        )

    async def save_state(self, folder: Path) -> None:
        """Of every role that its workers host."""
        await self.colocation.learn(lambda: self.workers.call(Learner.save_state, folder))

    def learning_rate(self, step: int) -> float:
        assert self.spec.training is not None
        return learning_rate(step, self.spec.training)

    async def _run(
        self, minibatch: Minibatch, call: Callable[[WorkerGroup[Learner], Minibatch], Awaitable[Update]]
    ) -> Update:
        members = self.workers.members
        shares = [
            ToTrain(minibatch.share(examples).objectives)
            for examples in partition_batch(minibatch.examples, len(members))
        ]
        updates = await self.colocation.learn(lambda: asyncio.gather(*map(call, members, shares)))
        metrics = {}
        for name in dict.fromkeys(name for update in updates for name in update.metrics):
            total, count = np.sum([update.metrics.get(name, (0, 0)) for update in updates], axis=0)
            metrics[name] = float(total), int(count)
        logprobs = {
            episode: values
            for share, update in zip(shares, updates, strict=True)
            for episode, values in zip(share.episodes, update.logprobs, strict=bool(update.logprobs))
        }
        return Update(
            metrics, [logprobs[each] for each in minibatch.episodes if logprobs], updates[0].grad_norm
        )


@dataclass(frozen=True)
class RemoteClassifier:
    """The controller's handle on a stock classifier that serves as a reward model."""

    workers: WorkerGroup[Classifier]
    colocation: ColocationScheduler

    async def scores(self, episodes: list[Episode]) -> list[float]:
        return await _for_each(
            episodes, self.workers, self.colocation, lambda one, share: one.call(Classifier.scores, share)
        )


async def _for_each(
    episodes: list[Episode],
    workers: WorkerGroup[Worker],
    colocation: ColocationScheduler,
    call: Callable[[WorkerGroup[Worker], list[Episode]], Awaitable[list[Value]]],
) -> list[Value]:
    if not episodes:
        return []
    partitions = partition_batch([(episode,) for episode in episodes], len(workers.members))
    shares = [ToRead(episode for (episode,) in examples) for examples in partitions]
    results = await colocation.learn(lambda: asyncio.gather(*map(call, workers.members, shares)))
    found = {e: value for pair in zip(shares, results, strict=True) for e, value in zip(*pair, strict=True)}
    return [found[episode] for episode in episodes]
