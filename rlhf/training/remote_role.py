"""One role, as the controller calls it: a batch is split over its workers, and the results are joined."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from rlhf.algorithms.objective import Minibatch
from rlhf.algorithms.schedules import learning_rate
from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.group import WorkerGroup
from rlhf.data.chat import Renderer
from rlhf.episode import Episode, Floats, Output
from rlhf.learning.learner import Learner, Update
from rlhf.learning.microbatches import partition_batch
from rlhf.learning.serialization import ToRead, ToTrain
from rlhf.models.role import RoleSpec
from rlhf.rewards.classifier import Classifier

Value = TypeVar("Value")
_Shares = list[tuple[WorkerGroup[Learner], ToTrain]]
_Annotation = Literal["old_logprobs", "reference_logprobs", "values"]


@dataclass(frozen=True)
class RemoteRole:
    """The controller's handle on a role, which splits each batch over its data-parallel workers."""

    workers: WorkerGroup[Learner]
    spec: RoleSpec
    colocation: ColocationScheduler = field(default_factory=ColocationScheduler)

    async def read(self, episodes: list[Episode], output: Output) -> list[Floats]:
        """One output for each episode, without a gradient."""
        return await _for_each(episodes, self, Learner.forward_only, role=self.spec.name, output=output)

    async def annotate(self, episodes: list[Episode], output: Output, name: _Annotation) -> None:
        """Stores one output of the role in that field of each episode."""
        for episode, row in zip(episodes, await self.read(episodes, output), strict=True):
            setattr(episode, name, row)

    async def gap(self, episode: Episode) -> float:
        """By how much its log-probabilities differ from the sampler's, per token."""
        (logprobs,) = await self.read([episode], "logprobs")
        return float(np.abs(logprobs - episode.sampler_logprobs).mean())

    async def scores(self, episodes: list[Episode]) -> list[float]:
        """A reward model's score for each episode."""
        return [float(score[0]) for score in await self.read(episodes, "score")]

    async def measure(self, minibatch: Minibatch) -> Update:
        """The mini-batch's losses, without an update."""
        shares = self._partition(minibatch)
        calls = (worker.call(Learner.measure, self.spec.name, share) for worker, share in shares)
        return _gather(minibatch, shares, await self.colocation.call_learners(calls))

    async def update(self, minibatch: Minibatch, step: int) -> Update:
        """Makes one optimiser update, at the learning rate of that step."""
        shares, rate = self._partition(minibatch), self.learning_rate(step)
        calls = (worker.call(Learner.update, self.spec.name, share, rate) for worker, share in shares)
        return _gather(minibatch, shares, await self.colocation.call_learners(calls))

    async def save_model(self, folder: Path, renderer: Renderer) -> None:
        """Writes the adapter or the whole model, as stock libraries load it."""
        arguments = self.spec.name, folder, renderer.saved_template, renderer.template_kwargs
        await self.colocation.call_learners(
            one.call(Learner.save_model, *arguments) for one in self.workers.members
        )

    async def save_state(self, folder: Path) -> None:
        """Writes the weights and optimiser state of every role that its workers host."""
        await self.colocation.call_learners(
            one.call(Learner.save_state, folder) for one in self.workers.members
        )

    def learning_rate(self, step: int) -> float:
        """The role's scheduled rate at that step."""
        assert self.spec.training is not None
        return learning_rate(step, self.spec.training)

    def _partition(self, minibatch: Minibatch) -> _Shares:
        parts = partition_batch(minibatch.examples, len(self.workers.members))
        shares = [ToTrain(minibatch.share(examples).objectives) for examples in parts]
        return list(zip(self.workers.members, shares, strict=True))


def _gather(minibatch: Minibatch, shares: _Shares, updates: list[Update]) -> Update:
    metrics = {}
    for name in dict.fromkeys(name for update in updates for name in update.metrics):
        total, count = np.sum([update.metrics.get(name, (0, 0)) for update in updates], axis=0)
        metrics[name] = float(total), int(count)
    logprobs = {
        episode: values
        for (_, share), update in zip(shares, updates, strict=True)
        for episode, values in zip(share.episodes, update.logprobs, strict=bool(update.logprobs))
    }
    return Update(metrics, [logprobs[each] for each in minibatch.episodes if logprobs], updates[0].grad_norm)


@dataclass(frozen=True)
class RemoteClassifier:
    """The controller's handle on a stock classifier that serves as a reward model."""

    workers: WorkerGroup[Classifier]
    colocation: ColocationScheduler

    async def scores(self, episodes: list[Episode]) -> list[float]:
        """The classifier's score for each episode."""
        return await _for_each(episodes, self, Classifier.scores)


async def _for_each(
    episodes: list[Episode],
    handle: RemoteRole | RemoteClassifier,
    method: Callable[..., list[Value]],
    **arguments: object,
) -> list[Value]:
    if not episodes:
        return []
    workers = handle.workers.members
    partitions = partition_batch([(episode,) for episode in episodes], len(workers))
    shares = [ToRead(episode for (episode,) in examples) for examples in partitions]
    calls = (one.call(method, episodes=own, **arguments) for one, own in zip(workers, shares, strict=True))
    results = await handle.colocation.call_learners(calls)
    found = {e: value for pair in zip(shares, results, strict=True) for e, value in zip(*pair, strict=True)}
    return [found[episode] for episode in episodes]
