"""Splits examples into micro-batches by the number of tokens that the model will compute."""

from itertools import groupby
from statistics import fmean

import numpy as np

from rlhf.algorithms.objective import Example
from rlhf.episode import Episode, Identities, Reply
from rlhf.models.attention.tree import common_prefix_length


def split_by_tokens(examples: list[Example], budget: int, share_prefixes: bool) -> list[list[Example]]:
    """A group is split only if it is over the budget alone; an episode or a pair never is."""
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
    """For a rank that has run out of work while the others go on."""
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
