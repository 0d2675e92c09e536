"""Splits a step's episodes into optimiser updates."""

from dataclasses import dataclass

import numpy as np

from rlhf.algorithms.aggregation import episode_weights
from rlhf.algorithms.losses import can_change_gradient
from rlhf.episode import Episode, by_group
from rlhf.recipe.schema import AlgorithmSettings


@dataclass(frozen=True)
class Minibatch:
    """One optimiser update. Its loss is the sum of each episode's loss times its weight."""

    episodes: list[Episode]
    weights: list[float]


def split_for_updates(
    episodes: list[Episode], epochs: int, size: int | None, random: np.random.Generator
) -> list[list[Episode]]:
    """Groups are shuffled whole, so that the samples of a prompt still share its tokens."""
    groups, size = by_group(episodes), size or max(len(episodes), 1)
    updates = []
    for _ in range(epochs):
        shuffled = [episode for index in random.permutation(len(groups)) for episode in groups[index]]
        updates += [shuffled[start : start + size] for start in range(0, len(shuffled), size)]
    return updates


def weigh(episodes: list[Episode], settings: AlgorithmSettings, max_length: int) -> Minibatch | None:
    """Episodes that cannot change the gradient count in the denominator and are then left out.

    Returns None if no token carries a loss, in which case there is no update to make.
    """
    masked = settings.truncated == "mask"
    counts = [0 if masked and episode.finish == "length" else episode.action_count for episode in episodes]
    if not any(counts):
        return None
    weights = episode_weights(counts, settings.aggregation, max_length)
    kept = [i for i, episode in enumerate(episodes) if weights[i] and can_change_gradient(episode, settings)]
    return Minibatch([episodes[i] for i in kept], [weights[i] for i in kept])
