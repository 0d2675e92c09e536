"""The order in which training takes its rows: an endless run of passes. A resume needs only a position."""

from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")


def take(items: list[Item], position: int, count: int, shuffle_seed: int | None) -> dict[int, Item]:
    """The next items, keyed by position."""
    taken = {}
    for index in range(position, position + count):
        lap, offset = divmod(index, len(items))
        row = offset if shuffle_seed is None else _order(len(items), shuffle_seed, lap)[offset]
        taken[index] = items[row]
    return taken


def take_mixed(
    parts: list[tuple[float, list[Item]]], position: int, count: int, shuffle_seed: int | None
) -> dict[int, Item]:
    """From several lists in turn, each as often as its weight says: weights 2 and 1 give a b a a b a.

    A list's k-th item is due at the time (k + 1/2) / weight, and items are taken as they fall due.
    """
    weights = [weight for weight, _ in parts]
    # By this time, fewer than `position` have fallen due.
    time = max(position - len(parts), 0) / sum(weights)
    used = [max(int(time * weight - 0.5), 0) for weight in weights]
    taken = {}
    for index in range(sum(used), position + count):
        due = min(range(len(parts)), key=lambda part: (used[part] + 0.5) / weights[part])
        if index >= position:
            taken[index] = take(parts[due][1], used[due], 1, shuffle_seed)[used[due]]
        used[due] += 1
    return taken


@lru_cache(maxsize=64)
def _order(size: int, seed: int, lap: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, lap]).permutation(size)
