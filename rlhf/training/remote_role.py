"""One role, as the controller calls it: a batch is split over its workers, and the results are joined."""

import math
import sys
from collections.abc import Callable, Sequence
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
_BUCKET_BYTES = 2**28
_Annotation = Literal["old_logprobs", "reference_logprobs", "values"]


@dataclass(frozen=True)
class RemoteRole:
    """The controller's handle on a role, which splits each batch over its data-parallel workers."""

    workers: WorkerGroup[Learner]
    spec: RoleSpec
    colocation: ColocationScheduler = field(default_factory=ColocationScheduler)
    sequence_parallel: int = 1  # this many neighbouring workers get one share, and the first answers for all

    async def read(self, episodes: list[Episode], output: Output) -> list[Floats]:
        """One output for each episode, without a gradient."""
        return await _for_each(episodes, self, Learner.forward_only, self.spec.name, output=output)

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

    async def scores_and_reference(self, episodes: list[Episode]) -> list[float]:
        """As `scores`, for a reward model on the reference's weights. It sets `reference_logprobs` too."""
        acting = [each for each in episodes if each.action_count]
        idle = [each for each in episodes if not each.action_count]
        scores = dict(zip(idle, await self.scores(idle), strict=True))
        both = await _for_each(
            acting, self, Learner.read_together, self.spec.name, outputs=("score", "logprobs")
        )
        for episode, (score, logprobs) in zip(acting, both, strict=True):
            scores[episode], episode.reference_logprobs = float(score[0]), logprobs
        return [scores[each] for each in episodes]

    async def measure(self, minibatch: Minibatch) -> Update:
        """The mini-batch's losses, without an update."""
        shares = self._partition(minibatch)
        return _gather(minibatch, shares, await _call(self, shares, Learner.measure, self.spec.name))

    async def update(self, minibatch: Minibatch, step: int) -> Update:
        """Makes one optimiser update, at the learning rate of that step."""
        shares, rate = self._partition(minibatch), self.learning_rate(step)
        updates = await _call(self, shares, Learner.update, self.spec.name, learning_rate=rate)
        return _gather(minibatch, shares, updates)

    async def follow(self, policy: "RemoteRole") -> float:
        """Moves this role's average towards the policy, and returns the norm that its rank could not hold."""
        name, lost = policy.spec.name, 0.0
        size = sys.maxsize if policy.spec.model.lora else _BUCKET_BYTES  # an adapter's factors go together
        buckets = await policy.workers.call(Learner.buckets, name, size)
        for index in range(len(buckets)):
            made = (one.hold(Learner.weights, name, 0, buckets, index) for one in policy.workers.members)
            bucket = (await policy.colocation.call_learners(made))[0]
            taken = (one.receive(Learner.follow, bucket) for one in self.workers.members)
            lost += (await self.colocation.call_learners(taken))[0]
        return math.sqrt(lost)

    async def save_model(self, folder: Path, renderer: Renderer) -> None:
        """Writes the adapter or the whole model, as stock libraries load it."""
        arguments = self.spec.name, folder, renderer.saved_template, renderer.template_kwargs
        await self.colocation.call_learners(
            one.call(Learner.save_model, *arguments) for one in self.workers.members
        )

    async def save_state(self, folder: Path) -> bool:
        """Saves every role that its workers host, and says whether any of them is still writing."""
        calls = (one.call(Learner.save_state, folder) for one in self.workers.members)
        return any(await self.colocation.call_learners(calls))

    def learning_rate(self, step: int) -> float:
        """The role's scheduled rate at that step."""
        assert self.spec.training is not None
        return learning_rate(step, self.spec.training)

    def _partition(self, minibatch: Minibatch) -> list[ToTrain]:
        parts = partition_batch(minibatch.examples, len(self.workers.members) // self.sequence_parallel)
        return [ToTrain(minibatch.share(examples).objectives) for examples in parts]


def _gather(minibatch: Minibatch, shares: list[ToTrain], updates: list[Update]) -> Update:
    metrics = {}
    for name in dict.fromkeys(name for update in updates for name in update.metrics):
        total, count = np.sum([update.metrics.get(name, (0, 0)) for update in updates], axis=0)
        metrics[name] = float(total), int(count)
    logprobs = {
        episode: values
        for share, update in zip(shares, updates, strict=True)
        for episode, values in zip(share.episodes, update.logprobs, strict=bool(update.logprobs))
    }
    return Update(metrics, [logprobs[each] for each in minibatch.episodes if logprobs], updates[0].grad_norm)


@dataclass(frozen=True)
class RemoteClassifier:
    """The controller's handle on a stock classifier that serves as a reward model."""

    workers: WorkerGroup[Classifier]
    colocation: ColocationScheduler
    sequence_parallel = 1

    async def scores(self, episodes: list[Episode]) -> list[float]:
        """The classifier's score for each episode."""
        return await _for_each(episodes, self, Classifier.scores)


async def _for_each(
    episodes: list[Episode],
    handle: RemoteRole | RemoteClassifier,
    method: Callable[..., list[Value]],
    *before: object,
    **named: object,
) -> list[Value]:
    if not episodes:
        return []
    count = len(handle.workers.members) // handle.sequence_parallel
    partitions = partition_batch([(episode,) for episode in episodes], count)
    shares = [ToRead(episode for (episode,) in examples) for examples in partitions]
    results = await _call(handle, shares, method, *before, **named)
    found = {e: value for pair in zip(shares, results, strict=True) for e, value in zip(*pair, strict=True)}
    return [found[episode] for episode in episodes]


async def _call(
    handle: RemoteRole | RemoteClassifier,
    shares: Sequence[object],
    method: Callable[..., Value],
    *before: object,
    **named: object,
) -> list[Value]:
    """Calls `method(*before, share, **named)` on every worker, and returns the result for each share."""
    step, workers = handle.sequence_parallel, enumerate(handle.workers.members)
    calls = (one.call(method, *before, shares[rank // step], **named) for rank, one in workers)
    return (await handle.colocation.call_learners(calls))[::step]
