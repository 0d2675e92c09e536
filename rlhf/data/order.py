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
        taken[index] = items[
            offset if shuffle_seed is None else _order(len(items), shuffle_seed, lap)[offset]
        ]
    return taken


@lru_cache(maxsize=2)
def _order(size: int, seed: int, lap: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, lap]).permutation(size)
