"""From an episode's reward to what is maximised: the rules for long replies, and the KL penalty."""

import numpy as np
import torch
from numpy.typing import NDArray

from rlhf.algorithms.kl import estimate_kl
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings

Scores = NDArray[np.float64]


def shaped_score(episode: Episode, settings: AlgorithmSettings, max_length: int) -> float:
    """The overlong penalty rises from 0 to its full size over the last share of `max_length`."""
    assert episode.reward is not None
    score = 0.0 if settings.truncated == "zero" and episode.finish == "length" else episode.reward
    buffer = settings.overlong_share * max_length
    return score - settings.overlong_penalty * max(0.0, episode.action_count - (max_length - buffer)) / buffer


def token_rewards(episode: Episode, score: float, settings: AlgorithmSettings) -> Scores:
    """One reward per action: the KL penalty where it belongs in the reward, and the score on the last."""
    rewards = np.zeros(episode.action_count)
    if settings.kl_in == "reward" and settings.kl_coef > 0:
        old, reference = torch.tensor(episode.old_logprobs), torch.tensor(episode.reference_logprobs)
        rewards -= settings.kl_coef * estimate_kl(old, reference, settings.estimator).numpy()
    rewards[-1] += score
    return rewards
