"""From an episode's reward to what is maximised: rules for length and tools, and the KL penalty."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from rlhf.algorithms.kl import estimate_kl
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings

Scores = NDArray[np.float64]
Score = Callable[[Episode], float]
_TURNS_FOR_FULL_BONUS = 10


def shaped_score(episode: Episode, settings: AlgorithmSettings, max_length: int) -> float:
    """The episode's reward after clipping, the tool bonus and the penalties.

    The overlong penalty rises from 0 to its full size over the last share of `max_length`.
    """
    assert episode.reward is not None
    score = 0.0 if settings.truncated == "zero" and episode.finish != "stop" else episode.reward
    if settings.reward_clip is not None:
        score = min(max(score, -settings.reward_clip), settings.reward_clip)
    score += settings.tool_bonus * min(1, episode.counts.get("tool_turns", 0) / _TURNS_FOR_FULL_BONUS)
    score -= settings.malformed_penalty * bool(episode.counts.get("malformed"))
    max_length = episode.action_limit or max_length
    buffer = settings.overlong_share * max_length
    excess = episode.inherited + episode.action_count - (max_length - buffer)
    return score - settings.overlong_penalty * max(0.0, excess) / buffer


def token_rewards(episode: Episode, score: float, settings: AlgorithmSettings) -> Scores:
    """One reward per action. A turn's part of the score is on its last action, and the rest at the end."""
    rewards = dense_rewards(episode, settings)
    for turn, reward in episode.turn_rewards.items():
        rewards[episode.turn_ends[turn] - 1] += reward
    rewards[-1] += score - sum(episode.turn_rewards.values())
    return rewards


def with_dense_rewards(score: Score, settings: AlgorithmSettings) -> Score:
    """Adds an episode's dense rewards to its score, for an estimator that sees one number for each."""
    return lambda episode: score(episode) + float(dense_rewards(episode, settings).sum())


def dense_rewards(episode: Episode, settings: AlgorithmSettings) -> Scores:
    """What each action earns beside the score."""
    penalties = kl_penalties(episode, settings)
    return penalties if episode.shaping is None else penalties + episode.shaping


def kl_penalties(episode: Episode, settings: AlgorithmSettings) -> Scores:
    """The KL penalty as a reward for each action. It is 0 unless `kl_in` is "reward"."""
    rewards = np.zeros(episode.action_count)
    if settings.kl_in == "reward" and settings.kl_coef > 0:
        old, reference = torch.tensor(episode.old_logprobs), torch.tensor(episode.reference_logprobs)
        rewards -= settings.kl_coef * estimate_kl(old, reference, settings.estimator).numpy()
    return rewards
