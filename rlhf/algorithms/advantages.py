"""Advantage estimators: how much better each episode did than its baseline."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from rlhf.algorithms.kl import estimate_kl
from rlhf.episode import Episode, Floats, by_group
from rlhf.recipe.schema import AlgorithmSettings

Scores = NDArray[np.float64]


def grpo(scores: Scores) -> Scores:
    return (scores - scores.mean()) / (scores.std(ddof=1) + 1e-6)


def rloo(scores: Scores) -> Scores:
    return (scores - scores.mean()) * len(scores) / (len(scores) - 1)


GROUP_ESTIMATORS: dict[str, Callable[[Scores], Scores]] = {"grpo": grpo, "rloo": rloo}


def group_advantages(scores: Scores, estimator: str) -> Scores:
    # Equal scores would leave rounding noise, which GRPO's division blows up. This covers a lone score too.
    if scores.max() == scores.min():
        return np.zeros_like(scores)
    return GROUP_ESTIMATORS[estimator](scores)


def token_rewards(episode: Episode, settings: AlgorithmSettings) -> Scores:
    """One reward per action: the KL penalty where it belongs in the reward, and the score on the last."""
    assert episode.reward is not None
    rewards = np.zeros(episode.action_count)
    if settings.kl_in == "reward" and settings.kl_coef > 0:
        old, reference = torch.tensor(episode.old_logprobs), torch.tensor(episode.reference_logprobs)
        rewards -= settings.kl_coef * estimate_kl(old, reference, settings.estimator).numpy()
    if not (settings.truncated == "zero" and episode.finish == "length"):
        rewards[-1] += episode.reward
    return rewards


def assign_advantages(episodes: list[Episode], settings: AlgorithmSettings) -> None:
    """Sets `advantages` on scored episodes that have at least one action."""
    for group in by_group(episodes):
        scores = np.array([token_rewards(episode, settings).sum() for episode in group])
        for episode, advantage in zip(group, group_advantages(scores, settings.advantage), strict=True):
            per_action: Floats = np.full(episode.action_count, advantage, dtype=np.float32)
            episode.advantages = per_action
