"""What of an episode travels to a learner on Ray: every field, except those that are named here.

In one process nothing is pickled, and these are an ordinary list and mini-batch.
"""

import dataclasses
from itertools import chain
from typing import Any

from rlhf.algorithms.objective import Minibatch, Objective
from rlhf.codec import Encoded, decode, encode
from rlhf.episode import Episode

_CONTROLLER_ONLY = {
    "messages",
    "components",
    "baseline",
    "line_scores",
    "shaping",
    "sequences.versions",
    "answer",
}
# A loss on an output is given the annotations that go with it.
_ANNOTATIONS = {
    "logprobs": (
        "old_logprobs",
        "reference_logprobs",
        "advantages",
        "sequences.logprobs",
        "teacher_logprobs",
    ),
    "values": ("values", "returns"),
    "head": ("returns",),
}
_UNREAD = _CONTROLLER_ONLY.union(*_ANNOTATIONS.values())


class ToRead(list[Episode]):
    """Episodes for a pass without a loss, which arrive without their annotations."""

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (Episode, encode(Episode, self, _UNREAD | {"notes"}))


class ToTrain(Minibatch):
    """A mini-batch whose episodes arrive with the annotations that its losses read."""

    def __reduce__(self) -> tuple[Any, ...]:
        places = {episode: index for index, episode in enumerate(self.episodes)}
        omit = _UNREAD.difference(chain(*(_ANNOTATIONS.get(each, ()) for each in self.reads)))
        weights = [[([places[e] for e in k], w) for k, w in each.weights.items()] for each in self.objectives]
        bare = [dataclasses.replace(each, weights={}) for each in self.objectives]
        objectives = list(zip(bare, weights, strict=True))
        return _decode_minibatch, (objectives, encode(Episode, list(places), omit))


def _decode_minibatch(
    objectives: list[tuple[Objective, list[tuple[list[int], float]]]], encoded: Encoded
) -> Minibatch:
    episodes = decode(Episode, encoded)
    restored = [(each, {tuple(episodes[n] for n in k): w for k, w in pairs}) for each, pairs in objectives]
    return Minibatch([dataclasses.replace(each, weights=weights) for each, weights in restored])
