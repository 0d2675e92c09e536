"""Keeps groups running in the background, and hands each step its batch.

    rows ──> start, while the window has room ──> play and score ──> filter ──> take, when a step can

`collect` wakes whenever groups end. What it leaves running goes on while the step learns.
At a staleness of 0 the window holds one batch, so nothing is left.
"""

import asyncio
import math
from collections import deque
from dataclasses import dataclass

from rlhf.algorithms.filters import mixed_groups
from rlhf.algorithms.window import StalenessWindow
from rlhf.checkpoint.checkpoints import Position
from rlhf.episode import Episode, by_group
from rlhf.errors import RunError, Unhealthy
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.tracking.health import unscored_because
from rlhf.tracking.metrics import rollout_metrics, staleness_metrics
from rlhf.training.curriculum import Curriculum
from rlhf.training.rollouts import Rollouts
from rlhf.training.stage import Batch

_LARGEST_ROUND = 4  # batches


@dataclass
class Stream:
    """Keeps rollouts running in the background, and hands each step its batch."""

    rollouts: Rollouts
    curriculum: Curriculum
    window: StalenessWindow
    algorithm: AlgorithmSettings
    start: Position
    steps: int

    def __post_init__(self) -> None:
        self._next_row = self.start.rows_used
        self._owed = deque(self.start.in_flight)  # groups that were in flight at the checkpoint
        self._running: set[asyncio.Task[list[Episode]]] = set()
        self._ended = asyncio.Queue[asyncio.Task[list[Episode]]]()
        self._accepted: dict[int, list[Episode]] = {}

    async def collect(self, step: int) -> Batch:
        await self.curriculum.select(self.rollouts)
        size = self.window.groups_per_step
        rejected: list[list[Episode]] = []
        rounds = 0
        while True:
            while not self._ended.empty():
                rejected += self._filter_groups(self._ended.get_nowait())
            if count := self._wanted(step, len(rejected)):
                rounds = 1 + (len(rejected) // size if self.window.staleness else rounds)
                if rounds > self.algorithm.sampling_rounds and len(self._accepted) < size:
                    raise self._too_few(step, rejected)
                self._start(count, step)
            if (taken := self.window.take(step)) is not None:
                return self._batch(step, taken, rejected)
            rejected += self._filter_groups(await self._ended.get())

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _wanted(self, step: int, rejected: int) -> int:
        """How many groups to start now. Without staleness they start in rounds, sized by the yield."""
        room = max(self.window.room(self.steps - step + 1), 0)
        if self.window.staleness:
            return room
        if self._running:
            return 0
        accepted = len(self._accepted)
        estimate = math.ceil(room * max(accepted + rejected, 1) / max(accepted, 1))
        return min(estimate, _LARGEST_ROUND * self.window.groups_per_step)

    def _start(self, count: int, step: int) -> None:
        groups = [self._owed.popleft() for _ in range(min(count, len(self._owed)))]
        groups += range(self._next_row, end := self._next_row + count - len(groups))
        self._next_row = end
        for group in groups:
            self.window.start(group, step)
        workload, greedy = self.curriculum.workload, self.algorithm.requirements.greedy_baseline
        for lot in self.rollouts.scored_together(groups, workload):
            prompts = {group: self.curriculum.prompt(group) for group in lot}
            task = asyncio.create_task(self.rollouts.for_training(workload, prompts, step, greedy))
            task.add_done_callback(self._ended.put_nowait)
            self._running.add(task)

    def _filter_groups(self, task: asyncio.Task[list[Episode]]) -> list[list[Episode]]:
        """Returns the groups that the filter rejects. They leave room for others."""
        self._running.remove(task)
        rejected = []
        for members in by_group(task.result()):
            if self.algorithm.dynamic_sampling and not mixed_groups(members):
                self.window.remove(members[0].group)
                rejected.append(members)
            else:
                self.window.finish(members[0].group)
                self._accepted[members[0].group] = members
        return rejected

    def _batch(self, step: int, taken: list[int], unused: list[list[Episode]]) -> Batch:
        kept = [episode for group in taken for episode in self._accepted.pop(group)]
        for group in () if self.window.staleness else self.window.groups:  # a round that yielded too much
            self.window.remove(group)
            unused.append(self._accepted.pop(group))
        episodes = sorted([*kept, *(each for group in unused for each in group)], key=lambda each: each.group)
        metrics = rollout_metrics(episodes) | self.curriculum.metrics
        ages = staleness_metrics(kept, version=step - 1)
        if (oldest := ages.get("rollout/max_staleness", 0)) > self.window.staleness:
            raise RunError(
                f"Step {step} was given tokens that are {oldest} versions old, and rollout.max_staleness is "
                f"{self.window.staleness}. A generator has missed its weights. Resume the run."
            )
        metrics |= ages if self.window.staleness else {}
        metrics |= {"rollout/prompts": len(taken) + len(unused)} if self.algorithm.dynamic_sampling else {}
        return Batch(episodes, kept, Position(self._next_row, [*self.window.groups, *self._owed]), metrics)

    def _too_few(self, step: int, rejected: list[list[Episode]]) -> Unhealthy:
        accepted, failure = len(self._accepted), unscored_because([e for group in rejected for e in group])
        return Unhealthy(
            f"Stopped at step {step}: rewards differed in only {accepted} of {accepted + len(rejected)} "
            f"groups, where {self.window.groups_per_step} are needed. The task is too easy or too hard for "
            f"this policy.{failure} Raise algorithm.sampling_rounds, or lower train.steps to finish here."
        )
