"""The stages that learn from replies in a file: SFT, DPO, and reward and value models."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from rlhf.algorithms.objective import Minibatch
from rlhf.algorithms.offline import offline_objectives
from rlhf.data.examples import ExampleSet, Row
from rlhf.data.order import take
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.rewards.scorer import Scorer
from rlhf.tracking.metrics import Metrics, reward_metrics
from rlhf.training.checkpoints import Position
from rlhf.training.remote_role import RemoteRole
from rlhf.training.stage import Batch
from rlhf.training.update_metrics import objective_metrics, step_metrics, update_metrics


@dataclass
class OfflineStage:
    examples: ExampleSet
    held_out: dict[str, ExampleSet]
    trained: RemoteRole
    reference: RemoteRole | None
    scorer: Scorer | None  # gives a value model its targets, in place of 1 for chosen and -1 for rejected
    algorithm: AlgorithmSettings
    rows_per_step: int
    shuffle_seed: int | None
    max_length: int
    position: Position
    state: dict[str, float] = field(default_factory=dict)

    async def collect(self, step: int) -> Batch:
        used = self.position.rows_used
        episodes = await self._episodes(take(self.examples.rows, used, self.rows_per_step, self.shuffle_seed))
        self.position = Position(used + self.rows_per_step)
        return Batch(episodes, episodes, self.position, reward_metrics(episodes) if self.scorer else {})

    async def learn(self, episodes: list[Episode], step: int) -> Metrics:
        minibatch = await self._minibatch(episodes)
        updates = [await self.trained.update(minibatch, step)] if minibatch.examples else []
        counts = step_metrics(self.trained.learning_rate(step), [minibatch], updates)
        return counts | update_metrics(self.trained.spec.name, updates)

    async def evaluate(self) -> Metrics:
        metrics = Metrics()
        for name, examples in self.held_out.items():
            minibatch = await self._minibatch(await self._episodes(dict(enumerate(examples.rows))))
            found = objective_metrics([await self.trained.measure(minibatch)] if minibatch.examples else [])
            metrics |= {f"eval/{name}/{key}": value for key, value in found.items()}
        return metrics

    def save(self, folder: Path) -> None:
        """The data position is all that it has."""

    def load(self, folder: Path) -> None:
        pass

    async def close(self) -> None:
        pass

    async def _episodes(self, rows: dict[int, Row]) -> list[Episode]:
        tasks = {episode: row.task for group, row in rows.items() for episode in row.as_group(group)}
        if self.scorer is not None:
            await asyncio.gather(
                *(
                    self.scorer.call_functions(each, task, each.messages[-1].get("content", ""))
                    for each, task in tasks.items()
                )
            )
            await self.scorer.finish(tasks)
        return list(tasks)

    async def _minibatch(self, episodes: list[Episode]) -> Minibatch:
        if self.reference is not None:
            for episode, logprobs in zip(
                episodes, await self.reference.read(episodes, "logprobs"), strict=True
            ):
                episode.reference_logprobs = logprobs
        return Minibatch(offline_objectives(episodes, self.algorithm, self.max_length))
