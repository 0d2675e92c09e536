"""Covariance clipping: a few of the tokens that would sharpen the policy most are left out of the loss."""

import numpy as np

from rlhf.algorithms.filters import with_enough_advantage
from rlhf.algorithms.methods.base import Method, Step
from rlhf.episode import Episode, Floats
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.requirements import POLICY

_LOW, _HIGH = 1.0, 40.0  # only a token whose covariance lies between them is left out


class CovarianceClip(Method):
    """Applies covariance clipping to a step's batch, and separately to the episodes replayed beside it."""

    name = "covariance_clip"

    async def after_advantages(self, batch: list[Episode], replayed: list[Episode], step: Step) -> None:
        trained = with_enough_advantage(batch, 0)
        clip_by_covariance(trained, [np.array(e.old_logprobs) for e in trained], step.settings, step.random)
        present = await self.context.read(POLICY, replayed, "logprobs")
        clip_by_covariance(replayed, present, step.settings, step.random)


def clip_by_covariance(
    episodes: list[Episode], present: list[Floats], settings: AlgorithmSettings, random: np.random.Generator
) -> None:
    """Zeroes the advantages of some high-covariance tokens. `present` are the current log-probabilities.

    The means are the whole batch's, so no split changes the choice.
    """
    if not episodes:
        return
    advantages = np.concatenate([np.array(each.advantages) for each in episodes])
    old = np.concatenate([np.array(each.old_logprobs) for each in episodes])
    covariance = (advantages - advantages.mean()) * (old - old.mean())
    ratio = np.exp(np.concatenate(present) - old)
    is_clipped = np.where(advantages > 0, ratio > 1 + settings.clip_high, ratio < 1 - settings.clip_low)
    candidates = np.flatnonzero((covariance > _LOW) & (covariance < _HIGH) & ~is_clipped)
    count = min(max(1, int(settings.covariance_clip * len(advantages))), len(candidates))
    advantages[random.choice(candidates, count, replace=False)] = 0
    ends = np.cumsum([each.action_count for each in episodes])[:-1]
    for episode, row in zip(episodes, np.split(advantages, ends), strict=True):
        episode.advantages = row
