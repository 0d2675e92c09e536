"""Splits episodes into micro-batches by the number of tokens that the model will compute."""

from itertools import groupby

from rlhf.episode import Episode
from rlhf.models.tree import common_prefix_length


def split_by_tokens(episodes: list[Episode], budget: int, share_prefixes: bool) -> list[list[int]]:
    """Indices into `episodes`. A group is split only if it is over the budget alone; an episode never is."""
    order = sorted(range(len(episodes)), key=lambda index: episodes[index].sequences[0].token_ids.tobytes())
    batches: list[_Filling] = []
    for _, members in groupby(order, key=lambda index: episodes[index].group):
        group = list(members)
        if not batches or batches[-1].cost_with([episodes[index] for index in group]) > budget:
            batches.append(_Filling(share_prefixes))
        for index in group:
            if batches[-1].indices and batches[-1].cost_with([episodes[index]]) > budget:
                batches.append(_Filling(share_prefixes))
            batches[-1].add(index, episodes[index])
    return [batch.indices for batch in batches]


class _Filling:
    """A micro-batch that episodes are added to in sorted order."""

    def __init__(self, share_prefixes: bool) -> None:
        self.indices: list[int] = []
        self._share_prefixes = share_prefixes
        self._last: Episode | None = None
        self._distinct = self._rows = self._width = 0

    def add(self, index: int, episode: Episode) -> None:
        self._distinct, self._rows, self._width = self._sizes_with([episode])
        self._last = episode
        self.indices.append(index)

    def cost_with(self, episodes: list[Episode]) -> int:
        distinct, rows, width = self._sizes_with(episodes)
        return distinct if self._share_prefixes else rows * width

    def _sizes_with(self, episodes: list[Episode]) -> tuple[int, int, int]:
        distinct, rows, width, last = self._distinct, self._rows, self._width, self._last
        for episode in episodes:
            neighbours = [last.sequences[0].token_ids] if last else []
            for sequence in episode.sequences:
                shared = max(
                    (common_prefix_length(sequence.token_ids, other) for other in neighbours), default=0
                )
                distinct, rows, width = distinct + len(sequence) - shared, rows + 1, max(width, len(sequence))
                neighbours = [sequence.token_ids]
            last = episode
        return distinct, rows, width
