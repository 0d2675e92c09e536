"""Deals a batch out to the ranks of a group, so that they finish together."""

from collections import defaultdict

from rlhf.algorithms.objective import Example
from rlhf.episode import Tokens
from rlhf.learning.microbatches import split_by_tokens
from rlhf.models.tree import build_tree

_ATTENTION_BREAK_EVEN = 20_000  # about the depth at which a 7B model's attention costs what its layers do


def deal(examples: list[Example], ranks: int) -> list[list[Example]]:
    """A group stays on one rank, to share its prompt, unless it is more than a rank's fair share.

    With trees that cost 5, 4, 3 and 2, two ranks get 5 + 2 and 4 + 3. A share may be empty.
    """
    if ranks == 1 or not examples:
        return [examples, *([] for _ in range(ranks - 1))]
    groups = defaultdict[int, list[Example]](list)
    for example in examples:
        groups[example[0].group].append(example)
    fair = sum(len(build_tree(_inputs(group)).depth) for group in groups.values()) // ranks + 1
    trees = [(_cost(part), part) for group in groups.values() for part in split_by_tokens(group, fair, True)]
    shares, loads = [list[Example]() for _ in range(ranks)], [0.0] * ranks
    for cost, tree in sorted(trees, key=lambda each: -each[0]):
        lightest = loads.index(min(loads))
        shares[lightest] += tree
        loads[lightest] += cost
    return shares


def _inputs(examples: list[Example]) -> list[Tokens]:
    return [tokens for example in examples for episode in example for tokens in episode.inputs]


def _cost(examples: list[Example]) -> float:
    depth = build_tree(_inputs(examples)).depth
    return len(depth) + float(depth.sum()) / _ATTENTION_BREAK_EVEN
