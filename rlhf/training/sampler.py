"""Fills a step's batch with episodes."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rlhf.algorithms.filters import mixed_groups
from rlhf.algorithms.replay import SUCCESS
from rlhf.data.order import take_mixed
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.tracking.health import Unhealthy
from rlhf.tracking.metrics import rollout_metrics
from rlhf.training.rollouts import Rollouts
from rlhf.training.stage import Batch
from rlhf.training.workloads import Workload

_LARGEST_ROUND = 4  # batches
_SELECTED = "selected_tasks.json"


@dataclass
class Sampler:
    rollouts: Rollouts
    workload: Workload
    prompts_per_step: int
    shuffle_seed: int | None
    selected: frozenset[str] | None = None  # the ids of the tasks to train on, once they have been chosen

    async def collect(self, position: int, step: int, algorithm: AlgorithmSettings) -> Batch:
        """With dynamic sampling, each further round takes as many prompts as the yield so far suggests."""
        if algorithm.select_tasks and self.selected is None:
            self.selected = await self._select(algorithm.select_tasks)
        selection = {} if self.selected is None else {"rollout/selected_tasks": len(self.selected)}
        episodes: list[Episode] = []
        wanted, count, used = self.prompts_per_step, self.prompts_per_step, 0
        for _ in range(algorithm.sampling_rounds):
            prompts = take_mixed(self._parts, position + used, count, self.shuffle_seed)
            episodes += await self.rollouts.for_training(
                self.workload, prompts, step, algorithm.advantage == "remax"
            )
            used += count
            if not algorithm.dynamic_sampling:
                return Batch(episodes, episodes, used, rollout_metrics(episodes) | selection)
            if len(groups := mixed_groups(episodes)) >= wanted:
                kept = [episode for group in groups[:wanted] for episode in group]
                metrics = rollout_metrics(episodes) | selection | {"rollout/prompts": used}
                return Batch(episodes, kept, used, metrics)
            count = min(
                math.ceil((wanted - len(groups)) * used / max(len(groups), 1)), _LARGEST_ROUND * wanted
            )
        raise Unhealthy(
            f"Stopped at step {step}: rewards differed in only {len(groups)} of {used} groups, "
            f"where {wanted} are needed. The task is too easy or too hard for this policy."
            f"{_failure(episodes)} Raise algorithm.sampling_rounds, or lower train.steps to finish here."
        )

    def save(self, folder: Path) -> None:
        if self.selected is not None:
            (folder / _SELECTED).write_text(json.dumps(sorted(self.selected)))

    def load(self, folder: Path) -> None:
        if (folder / _SELECTED).exists():
            self.selected = frozenset(json.loads((folder / _SELECTED).read_text()))

    @cached_property
    def _parts(self) -> list[tuple[float, list[Prompt]]]:
        parts = [
            (weight, [each for each in prompts if self.selected is None or each.task.id in self.selected])
            for weight, prompts in self.workload.prompts.weighted_parts
        ]
        return [(weight, prompts) for weight, prompts in parts if prompts]

    async def _select(self, samples: int) -> frozenset[str]:
        """The tasks that the starting policy solves at least once."""
        prompts, solved, failure = self.workload.prompts.prompts, set[str](), ""
        for start in range(0, len(prompts), size := _LARGEST_ROUND * self.prompts_per_step):
            some = dict(enumerate(prompts[start : start + size], start))
            episodes = await self.rollouts.for_selection(self.workload, some, samples)
            solved |= {each.task for each in episodes if (each.reward or 0) > SUCCESS}
            failure = failure or _failure(episodes)
        if not solved:
            raise Unhealthy(
                f"The starting policy solved none of {len(prompts)} tasks in {samples} tries each.{failure} "
                "Start from a stronger model, or set algorithm.select_tasks=0."
            )
        return frozenset(solved)


def _failure(episodes: list[Episode]) -> str:
    return next((f" Some are unscored: {each.error}." for each in episodes if each.error), "")
