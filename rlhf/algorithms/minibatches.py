"""Splits a step's episodes into optimiser updates, and states what each minimises."""

from dataclasses import replace
from functools import partial

import numpy as np

from rlhf.algorithms.aggregation import episode_weights
from rlhf.algorithms.losses import can_change_gradient, policy_loss
from rlhf.algorithms.objective import Objective
from rlhf.episode import Episode, Output, by_group
from rlhf.recipe.algorithm import Aggregation, AlgorithmSettings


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


def weigh(
    episodes: list[Episode], mode: Aggregation, max_length: int, mask_truncated: bool = False
) -> dict[Episode, float]:
    """The episodes that carry a loss, each with its weight."""
    counts = [0 if mask_truncated and each.finish != "stop" else each.action_count for each in episodes]
    weights = episode_weights(counts, mode, max_length)
    return {episode: weight for episode, weight in zip(episodes, weights, strict=True) if weight}


def policy_objective(
    episodes: list[Episode], settings: AlgorithmSettings, max_length: int
) -> Objective | None:
    """Episodes that cannot change the gradient count in the denominator and are then left out.

    Returns None if no token carries a loss, in which case there is no update to make.
    """
    weights = weigh(episodes, settings.aggregation, max_length, settings.truncated == "mask")
    if not weights:
        return None
    reads: list[Output] = ["logprobs", "entropies"] if settings.entropy_coef > 0 else ["logprobs"]
    return Objective(
        "policy",
        frozenset(reads),
        partial(policy_loss, settings=settings),
        {(episode,): weight for episode, weight in weights.items() if can_change_gradient(episode, settings)},
    )


def replay_objective(
    episodes: list[Episode], settings: AlgorithmSettings, max_length: int
) -> Objective | None:
    """The policy's loss alone, against the log-probabilities that each episode was first trained with."""
    bare = settings.model_copy(update={"kl_coef": 0.0, "entropy_coef": 0.0})
    if (objective := policy_objective(episodes, bare, max_length)) is None:
        return None
    weights = {example: settings.replay_weight * weight for example, weight in objective.weights.items()}
    return replace(objective, name="replay", weights=weights)
