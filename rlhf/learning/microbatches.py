"""Splits a batch over the data-parallel ranks and into micro-batches, by the tokens to be computed."""

from collections import defaultdict
from itertools import groupby, pairwise, starmap
from statistics import fmean

import numpy as np

from rlhf.algorithms.objective import Example
from rlhf.episode import Episode, Identities, Reply
from rlhf.models.attention.tree import common_prefix_length

_ATTENTION_BREAK_EVEN = 20_000  # about the depth at which a 7B model's attention costs what its layers do


def partition_batch(examples: list[Example], ranks: int) -> list[list[Example]]:
    """Each rank's share. A group stays on one rank, to share its prompt, unless it is over a fair share.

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


def split_by_tokens(examples: list[Example], budget: int, share_prefixes: bool) -> list[list[Example]]:
    """Micro-batches within the budget. Only a group that is over it alone is split, and never an example."""
    batches: list[_Filling] = []
    ordered = sorted(examples, key=lambda example: _inputs(example)[0].tobytes())
    for _, members in groupby(ordered, key=lambda example: example[0].group):
        group = list(members)
        if batches and batches[-1].cost_with(group) <= budget:
            for example in group:
                batches[-1].add(example)
            continue
        parts = _fill(group, budget, budget, share_prefixes)
        if len(parts) > 1:  # a small last part would use the processor badly
            even = _fill(group, budget, fmean(part.cost_with([]) for part in parts), share_prefixes)
            parts = min(even, parts, key=len)
        batches += parts
    return [batch.examples for batch in batches]


def dummy_episode() -> Episode:
    """An episode of one token, for a rank that has run out of work while the others go on."""
    token = np.zeros(1, np.int32)
    episode = Episode("dummy", 0, 0, transcript=token)
    episode.add_turn(token, Reply(token, np.zeros(1, np.float32), token, "stop"))
    return episode


def _fill(examples: list[Example], budget: int, enough: float, share_prefixes: bool) -> list["_Filling"]:
    parts = [_Filling(share_prefixes)]
    for example in examples:
        last = parts[-1]
        if last.examples and (last.cost_with([]) >= enough or last.cost_with([example]) > budget):
            parts.append(_Filling(share_prefixes))
        parts[-1].add(example)
    return parts


def _inputs(example: Example) -> list[Identities]:
    return [tokens for episode in example for tokens in episode.inputs]


class _Filling:
    """A micro-batch that examples are added to in sorted order."""

    def __init__(self, share_prefixes: bool) -> None:
        self.examples: list[Example] = []
        self._share_prefixes = share_prefixes
        self._distinct = self._rows = self._width = 0

    def add(self, example: Example) -> None:
        self._distinct, self._rows, self._width = self._sizes_with([example])
        self.examples.append(example)

    def cost_with(self, examples: list[Example]) -> int:
        distinct, rows, width = self._sizes_with(examples)
        return distinct if self._share_prefixes else rows * width

    def _sizes_with(self, examples: list[Example]) -> tuple[int, int, int]:
        distinct, rows, width = self._distinct, self._rows, self._width
        neighbour = _inputs(self.examples[-1])[0] if self.examples else None
        for inputs in map(_inputs, examples):
            for tokens in inputs:
                shared = 0 if neighbour is None else common_prefix_length(tokens, neighbour)
                distinct, rows, width = distinct + len(tokens) - shared, rows + 1, max(width, len(tokens))
                neighbour = tokens
            neighbour = inputs[0]
        return distinct, rows, width
