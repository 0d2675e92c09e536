"""How episodes travel to a learner: as a few long arrays, without their text.

Pickling thousands of episodes array by array would take most of the controller's time.
In one process nothing is pickled, and these are an ordinary list and mini-batch.
"""

import dataclasses
from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from rlhf.algorithms.objective import Minibatch, Objective
from rlhf.episode import Episode, TokenSequence

_LEFT_BEHIND = ("messages", "components", "baseline", "sequences", "line_scores", "shaping")
# A loss on an output is given the annotations that go with it.
_ANNOTATIONS = {
    "logprobs": ("old_logprobs", "reference_logprobs", "advantages"),
    "values": ("values", "returns"),
    "head": ("returns",),
}
_Rows = tuple[np.ndarray, list[int | None]]  # joined, and each one's length


class ToRead(list[Episode]):
    """Only their tokens arrive."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, _pack(self, ["task", "group", "sample", "transcript"], ["token_ids", "action_mask"])


class ToTrain(Minibatch):
    def __reduce__(self) -> tuple[Any, ...]:
        places = {episode: index for index, episode in enumerate(self.episodes)}
        unread = {*chain(*_ANNOTATIONS.values())}.difference(*(_ANNOTATIONS.get(e, ()) for e in self.reads))
        fields = [
            each.name for each in dataclasses.fields(Episode) if each.name not in (*_LEFT_BEHIND, *unread)
        ]
        arrays = ["token_ids", "action_mask", *self.reads & {"logprobs"}]
        objectives = [
            (
                dataclasses.replace(each, weights={}),
                [([places[e] for e in k], w) for k, w in each.weights.items()],
            )
            for each in self.objectives
        ]
        return _unpack_minibatch, (objectives, *_pack(list(places), fields, arrays))


def _pack(episodes: list[Episode], fields: list[str], of_sequences: list[str]) -> tuple[Any, ...]:
    columns = {name: [getattr(each, name) for each in episodes] for name in fields}
    joined = {
        name: _join(columns.pop(name))
        for name in chain(*_ANNOTATIONS.values(), ["transcript"])
        if name in columns
    }
    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    tokens = {name: _join([getattr(each, name) for each in sequences]) for name in of_sequences}
    return columns, joined, tokens, [len(each.sequences) for each in episodes]


def _unpack(
    columns: dict[str, list[Any]], joined: dict[str, _Rows], tokens: dict[str, _Rows], counts: list[int]
) -> list[Episode]:
    columns |= {name: list(_split(rows)) for name, rows in joined.items()}
    arrays = {name: _split(rows) for name, rows in tokens.items()}
    # None fails if it is read.
    absent: dict[str, Any] = dict.fromkeys(each.name for each in dataclasses.fields(TokenSequence))

    def sequence() -> TokenSequence:
        return TokenSequence(**absent | {name: next(rows) for name, rows in arrays.items()})

    return [
        Episode(
            sequences=[sequence() for _ in range(count)], **{name: each[n] for name, each in columns.items()}
        )
        for n, count in enumerate(counts)
    ]


def _unpack_minibatch(
    objectives: list[tuple[Objective, list[tuple[list[int], float]]]], *packed: Any
) -> Minibatch:
    episodes = _unpack(*packed)
    return Minibatch(
        [
            dataclasses.replace(each, weights={tuple(episodes[n] for n in k): w for k, w in weights})
            for each, weights in objectives
        ]
    )


def _join(rows: list[np.ndarray | None]) -> _Rows:
    present = [row for row in rows if row is not None]
    return np.concatenate(present or [np.empty(0)]), [None if row is None else len(row) for row in rows]


def _split(rows: _Rows) -> Iterator[Any]:
    joined, lengths = rows
    bounds = pairwise(accumulate((length or 0 for length in lengths), initial=0))
    return (None if n is None else joined[start:end] for n, (start, end) in zip(lengths, bounds, strict=True))
