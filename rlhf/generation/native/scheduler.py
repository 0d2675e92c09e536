"""Chooses the tokens of the next forward pass.

Samples run in the order of their arrival. When the cache is full the youngest steps back into the
queue, and later goes on from whatever of it is still cached.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlhf.episode import MediaSpan
from rlhf.generation.native.prefix_cache import PrefixCache
from rlhf.generation.sample import Sample
from rlhf.models.attention.tree import Indices


@dataclass(frozen=True)
class Span:
    """The last `len(token_ids)` tokens of `path` are to be computed."""

    path: Indices  # slots, from the first token of the context
    token_ids: list[int]
    media: Sequence[MediaSpan] = ()  # in its sample's context

    @property
    def depth(self) -> Indices:
        return np.arange(len(self.path) - len(self.token_ids), len(self.path))

    @property
    def slots(self) -> Indices:
        return self.path[len(self.path) - len(self.token_ids) :]


def padded_paths(paths: list[Indices], width: int) -> tuple[Indices, NDArray[np.bool_]]:
    """[paths, width], and where they are real. The padding repeats a path's first slot, which is written."""
    padded = np.repeat([path[:1] for path in paths], width, axis=1)
    mask = np.arange(width) < np.array([[len(path)] for path in paths])
    padded[mask] = np.concatenate(paths)
    return padded, mask


class _Path:
    def __init__(self, longest: int, held: Indices) -> None:
        self._slots = np.empty(longest, dtype=np.int64)
        self._slots[: len(held)], self.length = held, len(held)

    @property
    def slots(self) -> Indices:
        return self._slots[: self.length]

    def extend(self, token: int, cache: PrefixCache) -> None:
        parent = int(self._slots[self.length - 1]) if self.length else None
        self._slots[self.length] = cache.hold(parent, token)
        self.length += 1

    def commit(self, tokens: list[int], reserved: list[int], cache: PrefixCache) -> None:
        slots = cache.commit(int(self.slots[-1]), tokens, reserved)
        self._slots[self.length : self.length + len(slots)] = slots
        self.length += len(slots)


class Scheduler:
    """Admits samples while the KV cache has room, and gives their tokens slots."""

    pass_tokens = 1024  # bounds a pass's activations; a longer prompt takes several passes
    lookahead = 0  # the tokens of each sample that `reserve` makes room for

    def __init__(self, max_running: int) -> None:
        self.cache = PrefixCache(0)
        self._max_running = max_running
        self._waiting: OrderedDict[Sample, None] = OrderedDict()
        self._running: dict[Sample, _Path] = {}

    def add(self, sample: Sample) -> None:
        self._waiting[sample] = None
        self._waiting.move_to_end(sample, last=not sample.urgent)

    def remove(self, sample: Sample) -> None:
        self._waiting.pop(sample, None)
        if path := self._running.pop(sample, None):
            self.cache.release(path.slots)

    def resize_cache(self, tokens: int) -> None:
        self._waiting = OrderedDict.fromkeys([*self._running, *self._waiting])
        self._running.clear()
        self.cache = PrefixCache(tokens)

    def schedule(self) -> tuple[list[Span], dict[Sample, int]]:
        """The spans to compute, and the last slot of each sample that can be continued after them."""
        self._make_room_for_new_tokens()
        self._admit()
        spans, ready, budget = [], {}, self.pass_tokens
        for sample, path in self._running.items():
            if (start := self._first_to_compute(path.slots)) is None:
                continue
            stop = min(path.length, start + max(budget, 0))
            # An image is computed to its end, since its patches may attend to later ones.
            if stop > start:
                stop = next((each.stop for each in sample.media if each.start < stop < each.stop), stop)
                spans.append(self._span(sample, path.slots[:stop], start))
                self.cache.computed[path.slots[start:stop]] = True
                budget -= stop - start
            if stop == path.length:
                ready[sample] = int(path.slots[-1])
        return spans, ready

    def _first_to_compute(self, slots: Indices) -> int | None:
        """None makes the sample wait for the next pass."""
        # Computed slots are always a prefix of a path. They include those that this pass has
        # planned already, since a layer stores all its keys and values before it attends.
        return int(np.count_nonzero(self.cache.computed[slots]))

    def _span(self, sample: Sample, slots: Indices, start: int) -> Span:
        return Span(slots, sample.tokens[start : len(slots)], sample.media)

    def reserve(self) -> dict[Sample, Indices]:
        """The paths of the samples that go on, each with slots for its next tokens. All must be computed."""
        paths = {}
        for sample, path in list(self._running.items()):
            count = min(self.lookahead, sample.longest - path.length)
            while sample in self._running and self.cache.available < count:
                self._preempt_youngest()
            if sample in self._running:
                paths[sample] = np.append(path.slots, self.cache.reserve(count))
        return paths

    def commit(self, sample: Sample, tokens: list[int], reserved: list[int]) -> None:
        """Adds the tokens of a burst to a sample's path, in the slots that were reserved for them."""
        self._running[sample].commit(tokens, reserved, self.cache)

    def _preempt_youngest(self) -> None:
        youngest = next(reversed(self._running))
        self.remove(youngest)
        self._waiting[youngest] = None
        self._waiting.move_to_end(youngest, last=False)

    def _make_room_for_new_tokens(self) -> None:
        for sample, path in list(self._running.items()):
            while sample in self._running and path.length < len(sample.tokens):
                if self.cache.available:
                    path.extend(sample.identities[path.length], self.cache)
                else:
                    self._preempt_youngest()

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._max_running:
            sample = next(iter(self._waiting))
            # Leave each running sample room for its next tokens, or the newcomer would be evicted at once.
            headroom = len(self._running) * (1 + 2 * self.lookahead)
            cached = self.cache.find(sample.identities)
            if len(sample.identities) - self.cache.count_held(cached) + headroom > self.cache.available:
                return
            del self._waiting[sample]
            self.cache.hold_path(cached)
            path = self._running[sample] = _Path(sample.longest, cached)
            for token in sample.identities[len(cached) :]:
                path.extend(token, self.cache)
