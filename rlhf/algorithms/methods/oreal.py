"""OREAL (arXiv 2502.06781): one right and one wrong reply of a group, with tokens weighed by a scorer.

Its two losses have the gradient of `reinforce`, so all of their factors go into the advantages.
"""

import numpy as np
from torch.nn.functional import binary_cross_entropy_with_logits

from rlhf.algorithms.objective import CriticDesign, Forward, Loss
from rlhf.algorithms.shaping import Score, Scores
from rlhf.episode import Episode, by_group
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.models import CriticSettings


def token_weights(episode: Episode, is_right: bool, min_weight: float = 0.0) -> Scores:
    """How sure the scorer is by each token that the reply ends as it did. Without a scorer, 1."""
    if episode.values is None:
        return np.ones(episode.action_count)
    running_mean = episode.values.cumsum(dtype=float) / np.arange(1, len(episode.values) + 1)
    lean = np.tanh(running_mean / 2)  # 2 * sigmoid - 1
    return min_weight + (1 - min_weight) * np.maximum(lean if is_right else -lean, 0)


def oreal(episodes: list[Episode], score: Score, settings: AlgorithmSettings) -> list[Scores | None]:
    """Gives advantages to one right and one wrong reply of each group that has both."""
    leads: dict[Episode, float] = {}
    for group in by_group(episodes):
        signs = np.array([1 if score(each) > settings.correct_above else -1 for each in group])
        # Samples are drawn alike, so the first of each kind is a random one.
        for index in (signs.argmax(), signs.argmin()) if signs.max() > signs.min() else ():
            leads[group[index]] = (signs[index] - signs.mean()) * len(group) / (len(group) - 1)
    tokens = {side: sum(e.action_count for e in leads if (leads[e] > 0) == side) for side in (True, False)}
    found = {}
    for episode, lead in leads.items():
        episode.notes["is_right"] = is_right = bool(lead > 0)
        # The loss is a mean over both sides' tokens, and each side should count its own.
        factor = (1 if is_right else settings.negative_weight) * sum(tokens.values()) / tokens[is_right]
        found[episode] = factor * lead * token_weights(episode, is_right, settings.oreal.min_weight)
    return [found.get(episode) for episode in episodes]


def scorer_loss(forward: Forward) -> Loss:
    """Teaches the token scorer's mean over a reply to predict whether the reply is right."""
    logits = forward.by_episode.mean(forward.outputs["values"])
    is_right = forward.constant([each.notes["is_right"] for each in forward.episodes])
    loss = binary_cross_entropy_with_logits(logits, is_right, reduction="none")
    return Loss(loss, {"accuracy": (logits > 0) == is_right})


def critic(_: CriticSettings) -> CriticDesign:
    """OREAL's critic, which scores tokens."""
    return CriticDesign(frozenset({"values"}), scorer_loss, aggregation="seq_mean_token_sum")
