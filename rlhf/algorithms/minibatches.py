"""Splits a step's episodes into optimiser updates, and states what each minimises.

Every way of aggregating token losses is a weighted sum of per-episode sums. The weights are fixed before the
batch is split, so no split into micro-batches or ranks can change the gradient.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from rlhf.algorithms.losses import can_change_gradient, policy_loss
from rlhf.algorithms.objective import Objective
from rlhf.episode import Episode, Output, by_group
from rlhf.recipe.algorithm import Aggregation, AlgorithmSettings


def split_for_updates(
    episodes: list[Episode], epochs: int, size: int | None, random: np.random.Generator
) -> list[list[Episode]]:
    """The mini-batches of all epochs. Groups are shuffled whole, so samples still share their prompt."""
    groups = by_group(episodes)
    size = size or max(len(episodes), 1)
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
    """What the policy minimises on these episodes, or None if no token carries a loss.

    Episodes that cannot change the gradient count in the denominator and are then left out.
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


def episode_weights(action_counts: list[int], mode: Aggregation, max_length: int) -> list[float]:
    """The factor on each episode's summed token losses.

    With 1 and 3 actions, token_mean gives [1/4, 1/4] and seq_mean_token_mean gives [1/2, 1/6].
    """
    tokens, non_empty = sum(action_counts), sum(count > 0 for count in action_counts)

    def denominator(count: int) -> int:
        match mode:
            case "token_mean":
                return tokens
            case "seq_mean_token_mean":
                return count * non_empty
            case "seq_mean_token_sum":
                return non_empty
            case "fixed_length":
                return len(action_counts) * max_length

    return [1 / denominator(count) if count else 0.0 for count in action_counts]
