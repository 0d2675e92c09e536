"""Sums over time. Arrays hold actions only, so the observations between two actions take no time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rlhf.algorithms.shaping import Scores

_NEGLIGIBLE = 1e-20


def discounted(rewards: Scores, discount: float) -> Scores:
    """The discounted return from each action. With a discount of 0.5, [1, 0, 4] gives [2, 2, 4].

    Each round of the loop doubles how far a sum reaches.
    """
    sums, reach = np.array(rewards, np.float64), 1
    while reach < len(sums) and discount**reach > _NEGLIGIBLE:
        sums[:-reach] += discount**reach * sums[reach:]
        reach *= 2
    return sums


def gae(rewards: Scores, values: Scores, gamma: float, lam: float, final_value: float = 0.0) -> Scores:
    """Generalised advantage estimates. `final_value` is the value after the last action."""
    td_errors = rewards + gamma * np.append(values[1:], final_value) - values
    return discounted(td_errors, gamma * lam)


def whiten(rows: list[Scores]) -> list[Scores]:
    """Mean 0 and variance 1 over all the rows together."""
    filled = [row for row in rows if len(row)]
    if all((row == filled[0][0]).all() for row in filled):  # a lone token too; no noise is blown up
        return [np.zeros_like(row) for row in rows]
    mean, variance = moments(filled, ddof=1)
    scale = (variance + 1e-8) ** -0.5
    return [(row - mean) * scale for row in rows]


def moments(rows: Sequence[NDArray[np.floating]], ddof: int = 0) -> tuple[float, float]:
    """The mean and variance of all their values. Joining a large step's rows would take longer."""
    count = sum(map(len, rows))
    mean = sum(float(row.sum()) for row in rows) / count
    return mean, sum(float((centred := row - mean) @ centred) for row in rows) / (count - ddof)
