"""Deals a batch out to the ranks of a group, so that they finish together."""

from collections import defaultdict
from itertools import pairwise, starmap

import numpy as np

from rlhf.algorithms.objective import Example
from rlhf.learning.microbatches import split_by_tokens
from rlhf.models.attention.tree import common_prefix_length

_ATTENTION_BREAK_EVEN = 20_000  # about the depth at which a 7B model's attention costs what its layers do


def partition_batch(examples: list[Example], ranks: int) -> list[list[Example]]:
    """A group stays on one rank, to share its prompt, unless it is more than a rank's fair share.

    With trees that cost 5, 4, 3 and 2, two ranks get 5 + 2 and 4 + 3. A share may be empty.
    """
    if ranks == 1 or not examples:
        return [examples, *([] for _ in range(ranks - 1))]
    groups = defaultdict[int, list[Example]](list)
    for example in examples:
        groups[example[0].group].append(example)
    sizes = [(_measure(group), group) for group in groups.values()]
    fair = sum(tokens for (tokens, _), _ in sizes) // ranks + 1
    trees = [(cost, group) for (tokens, cost), group in sizes if tokens <= fair]
    for group in (group for (tokens, _), group in sizes if tokens > fair):
        trees += [(_measure(part)[1], part) for part in split_by_tokens(group, fair, True)]
    shares, loads = [list[Example]() for _ in range(ranks)], [0.0] * ranks
    for cost, tree in sorted(trees, key=lambda each: -each[0]):
        lightest = loads.index(min(loads))
        shares[lightest] += tree
        loads[lightest] += cost
    return shares


def _measure(examples: list[Example]) -> tuple[int, float]:
    """The distinct tokens of their tree and what they cost, without building it."""
    inputs = [tokens for example in examples for episode in example for tokens in episode.inputs]
    inputs = sorted(inputs, key=np.ndarray.tobytes) if inputs[1:] else inputs
    shared = [0, *starmap(common_prefix_length, pairwise(inputs))]
    branches = [range(start, len(tokens)) for start, tokens in zip(shared, inputs, strict=False)]
    count = sum(map(len, branches))
    depths = sum(len(branch) * (branch.start + branch.stop - 1) / 2 for branch in branches)
    return count, count + depths / _ATTENTION_BREAK_EVEN
