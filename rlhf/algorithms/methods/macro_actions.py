"""MA-RLHF (arXiv 2410.02743): GAE over runs of tokens, whose advantage each of their tokens takes."""

from itertools import pairwise

import numpy as np

from rlhf.algorithms.returns import gae
from rlhf.algorithms.shaping import Score, Scores, token_rewards
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings


def segment_lengths(turn_ends: list[int], size: int) -> list[int]:
    """The lengths of the macro actions. With a size of 3, turns of 4 and 5 tokens give 3 1, 3 1 1.

    The last token stands alone, or a mean would dilute the score.
    """
    starts = {start for bounds in pairwise([0, *turn_ends]) for start in range(*bounds, size)}
    return np.diff(sorted({*starts, turn_ends[-1] - 1, turn_ends[-1]})).tolist()


def over_segments(
    rewards: Scores, values: Scores, lengths: list[int], settings: AlgorithmSettings
) -> tuple[Scores, Scores]:
    """Each token's advantage and return."""
    starts = np.cumsum([0, *lengths[:-1]])
    values = np.add.reduceat(values, starts) / lengths
    rewards = np.add.reduceat(rewards, starts) / (lengths if settings.macro_pooling == "mean" else 1)
    advantages = gae(rewards, values, settings.gamma, settings.lam)
    return advantages.repeat(lengths), (advantages + values).repeat(lengths)


def macro_gae(episodes: list[Episode], score: Score, settings: AlgorithmSettings) -> list[Scores]:
    """Estimates advantages by GAE over macro actions, and sets each episode's `returns`."""
    found = []
    for episode in episodes:
        rewards, values = token_rewards(episode, score(episode), settings), np.array(episode.values, float)
        lengths = segment_lengths(episode.turn_ends, settings.macro_tokens)
        advantages, returns = over_segments(rewards, values, lengths, settings)
        episode.returns = returns.astype(np.float32)
        found.append(advantages)
    return found
