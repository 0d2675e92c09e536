"""Fills a step's batch with episodes."""

import math
from dataclasses import dataclass

from rlhf.algorithms.filters import mixed_groups
from rlhf.data.order import take
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.tracking.health import Unhealthy
from rlhf.tracking.metrics import rollout_metrics
from rlhf.training.rollouts import Rollouts
from rlhf.training.stage import Batch
from rlhf.training.workloads import Workload

_LARGEST_ROUND = 4  # batches


@dataclass(frozen=True)
class Sampler:
    rollouts: Rollouts
    workload: Workload
    prompts_per_step: int
    shuffle_seed: int | None

    async def collect(self, position: int, step: int, algorithm: AlgorithmSettings) -> Batch:
        """With dynamic sampling, each further round takes as many prompts as the yield so far suggests."""
        episodes: list[Episode] = []
        wanted, count, used = self.prompts_per_step, self.prompts_per_step, 0
        for _ in range(algorithm.sampling_rounds):
            prompts = take(self.workload.prompts.prompts, position + used, count, self.shuffle_seed)
            episodes += await self.rollouts.for_training(
                self.workload, prompts, step, algorithm.advantage == "remax"
            )
            used += count
            if not algorithm.dynamic_sampling:
                return Batch(episodes, episodes, used, rollout_metrics(episodes))
            if len(groups := mixed_groups(episodes)) >= wanted:
                kept = [episode for group in groups[:wanted] for episode in group]
                return Batch(episodes, kept, used, rollout_metrics(episodes) | {"rollout/prompts": used})
            count = min(
                math.ceil((wanted - len(groups)) * used / max(len(groups), 1)), _LARGEST_ROUND * wanted
            )
        failure = next((f" Some are unscored: {each.error}." for each in episodes if each.error), "")
        raise Unhealthy(
            f"Stopped at step {step}: rewards differed in only {len(groups)} of {used} groups, "
            f"where {wanted} are needed. The task is too easy or too hard for this policy.{failure} "
            "Raise algorithm.sampling_rounds, or lower train.steps to finish here."
        )
