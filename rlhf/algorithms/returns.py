"""Sums over time. Arrays hold actions only, so the observations between two actions take no time."""

import numpy as np

from rlhf.algorithms.shaping import Scores


def discounted(rewards: Scores, discount: float) -> Scores:
    """With a discount of 0.5, [1, 0, 4] gives [2, 2, 4]."""
    sums, later = np.empty(len(rewards)), 0.0
    for index in reversed(range(len(rewards))):
        later = sums[index] = rewards[index] + discount * later
    return sums


def gae(rewards: Scores, values: Scores, gamma: float, lam: float, final_value: float = 0.0) -> Scores:
    """Generalised advantage estimates. `final_value` is the value after the last action."""
    surprises = rewards + gamma * np.append(values[1:], final_value) - values
    return discounted(surprises, gamma * lam)


def whiten(rows: list[Scores]) -> list[Scores]:
    """Mean 0 and variance 1 over all the rows together."""
    every = np.concatenate(rows)
    if every.max() == every.min():  # covers a lone token, and leaves no rounding noise to blow up
        return [np.zeros_like(row) for row in rows]
    mean, deviation = every.mean(), np.sqrt(every.var(ddof=1) + 1e-8)
    return [(row - mean) / deviation for row in rows]
