"""The stages that learn from replies in a file: SFT, DPO, reward and value models, and offline RL."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlhf.algorithms.methods.base import OfflineMethod
from rlhf.algorithms.objective import Minibatch
from rlhf.checkpoint.checkpoints import Position
from rlhf.data.examples import EncodedRow, ExampleSet
from rlhf.data.order import take
from rlhf.episode import Episode
from rlhf.errors import InputError
from rlhf.recipe.requirements import CRITIC, REFERENCE
from rlhf.rewards.scorer import Scorer
from rlhf.tracking.metrics import Metrics, reward_metrics
from rlhf.training.remote_role import RemoteRole
from rlhf.training.stage import Batch
from rlhf.training.updates import move_reference, objective_metrics, step_metrics, update_metrics


@dataclass
class OfflineStage:
    """The stage that trains on a data set of replies, as SFT and DPO do."""

    examples: ExampleSet
    held_out: dict[str, ExampleSet]
    roles: dict[str, RemoteRole]  # the first is the one that the run is for
    scorer: Scorer | None  # gives a value model its targets, in place of those in the file
    method: OfflineMethod
    rows_per_step: int
    shuffle_seed: int | None
    position: Position
    state: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._trained = next(iter(self.roles.values()))
        self._rows: list[EncodedRow] = []
        self._odds: np.ndarray | None = None

    async def collect(self, step: int) -> Batch:
        if not self._rows:
            if not (rows := await self._select(self.examples)):
                raise InputError(self.method.if_none_selected)
            self._rows = rows
            self._odds = self.method.odds([row.episodes for row in rows]) if self.method.selects else None
        episodes = await self._episodes(self._next_rows(self.position.rows_used))
        self.position = Position(self.position.rows_used + self.rows_per_step)
        return Batch(episodes, episodes, self.position, reward_metrics(episodes) if self.scorer else {})

    async def learn(self, episodes: list[Episode], step: int, unfiltered: Sequence[Episode] = ()) -> Metrics:
        metrics, _ = await asyncio.gather(self._update(episodes, step), self._encode_next_rows())
        return metrics

    async def _encode_next_rows(self) -> None:
        """A large set is tokenised a step ahead, while the learners work."""
        for row in self._next_rows(self.position.rows_used).values():
            if not row.is_encoded:
                await asyncio.sleep(0)
                with suppress(InputError):  # the step that takes the row raises it
                    row.as_group(0)

    async def _update(self, episodes: list[Episode], step: int) -> Metrics:
        metrics = Metrics()
        for role, minibatch in await self._minibatches(episodes):
            updates = [await role.update(minibatch, step)] if minibatch.examples else []
            counts = step_metrics(role.learning_rate(step), [minibatch], updates)
            metrics = counts | update_metrics(role.spec.name, updates) | metrics
        return metrics | await move_reference(self.roles)

    async def evaluate(self) -> Metrics:
        metrics = Metrics()
        for name, examples in self.held_out.items():
            episodes = await self._episodes(dict(enumerate(await self._select(examples))))
            for role, minibatch in await self._minibatches(episodes) if episodes else ():
                found = objective_metrics([await role.measure(minibatch)] if minibatch.examples else [])
                metrics |= {f"eval/{name}/{key}": value for key, value in found.items()}
        return metrics

    def save(self, folder: Path) -> None:
        """The data position is all that it has."""

    def load(self, folder: Path, changed: Collection[str]) -> None:
        pass

    async def close(self) -> None:
        pass

    async def _select(self, examples: ExampleSet) -> list[EncodedRow]:
        if not self.method.selects:
            return examples.rows
        selected = await self.method.select([row.episodes for row in examples.rows])
        tasks = {task.id: task for task in examples.tasks}
        return [EncodedRow(tasks[group[0].task], group) for group in selected]

    def _next_rows(self, used: int) -> dict[int, EncodedRow]:
        if self._odds is None:
            return take(self._rows, used, self.rows_per_step, self.shuffle_seed)
        random = np.random.default_rng([self.shuffle_seed or 0, used])
        chosen = random.choice(len(self._rows), self.rows_per_step, p=self._odds / self._odds.sum())
        return {group: self._rows[index] for group, index in enumerate(chosen, used)}

    async def _episodes(self, rows: dict[int, EncodedRow]) -> list[Episode]:
        tasks = {episode: row.task for group, row in rows.items() for episode in row.as_group(group)}
        if self.scorer is not None:
            replies = [(each, task, each.messages[-1].get("content", "")) for each, task in tasks.items()]
            await asyncio.gather(*(self.scorer.call_functions(*each) for each in replies))
            await self.scorer.finish(tasks)
        return list(tasks)

    async def _minibatches(self, episodes: list[Episode]) -> list[tuple[RemoteRole, Minibatch]]:
        if REFERENCE in self.roles:
            await self.roles[REFERENCE].annotate(episodes, "logprobs", "reference_logprobs")
        own, of_critic = await self.method.objectives(episodes)
        critic = [(self.roles[CRITIC], Minibatch(of_critic))] if of_critic else []
        return [(self._trained, Minibatch(own)), *critic]
