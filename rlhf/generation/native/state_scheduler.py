"""Chooses the tokens of the next pass for a hybrid model, which can go on only from a saved state.

Keys and values are kept for every token, but a recurrent state is far larger, and so is kept only where a
pass has ended: after a prompt, and after each sample's latest token. The samples of a group start from
their prompt's state, and an episode's next turn from that of its last one.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from rlhf.generation.native.scheduler import Scheduler, Span
from rlhf.generation.sample import Sample
from rlhf.models.attention.tree import Indices

ROWS_PER_SAMPLE = 2  # in a pass, it reads one state and writes one


@dataclass(frozen=True)
class StateSpan(Span):
    """A span of a hybrid model, with the rows of the state store that it starts from and ends in."""

    source: int | None = None  # None at the start of a context
    target: int = 0


class StateScheduler(Scheduler):
    """A scheduler that also gives out the rows of the state store, the least recently used first."""

    def __init__(self, max_running: int) -> None:
        super().__init__(max_running)
        self._forget_states()

    @property
    def state_rows(self) -> int:
        return ROWS_PER_SAMPLE * self._max_running

    def resize_cache(self, tokens: int) -> None:
        super().resize_cache(tokens)
        self._forget_states()

    def schedule(self) -> tuple[list[Span], dict[Sample, int]]:
        self._written.clear()
        self._continued.clear()
        scheduled = super().schedule()
        for slot in self._continued:
            self._drop(slot, keep_row=True)
        return scheduled

    def _forget_states(self) -> None:
        self._rows: OrderedDict[int, int] = OrderedDict()  # by slot; the least recently used is first
        self._has_state = np.zeros(self.cache.capacity, np.bool_)
        self._free = list(reversed(range(self.state_rows)))
        self._passing = set[int]()  # states within a reply, which are dropped once they have been continued
        self._written = set[int]()  # in this pass
        self._continued = set[int]()  # passing ones whose row a token of this pass takes over

    def _first_to_compute(self, slots: Indices) -> int | None:
        saved = np.flatnonzero(self._has_state[slots] & self.cache.computed[slots])
        if not len(saved):
            return 0
        start, slot = int(saved[-1]) + 1, int(slots[saved[-1]])
        self._rows.move_to_end(slot)
        return None if slot in self._written and start < len(slots) else start

    def _span(self, sample: Sample, slots: Indices, start: int) -> Span:
        new = slots[start:]
        for slot in new[self._has_state[new]].tolist():  # it is that of a token which had the slot before
            self._drop(slot)
        parent, last = int(slots[start - 1]) if start else None, int(slots[-1])
        source, target = None if parent is None else self._rows[parent], None
        # Single tokens are computed last and together, so they all read a row before one overwrites it.
        if parent is not None and len(new) == 1 and parent in self._passing and parent not in self._continued:
            self._continued.add(parent)
            target = source
        self._rows[last] = self._take_row() if target is None else target
        self._has_state[last] = True
        self._written.add(last)
        if len(slots) > sample.context_length:
            self._passing.add(last)
        return StateSpan(slots, sample.tokens[start : len(slots)], sample.media, source, self._rows[last])

    def _take_row(self) -> int:
        if not self._free:
            self._drop(next(slot for slot in self._rows if slot not in self._continued))
        return self._free.pop()

    def _drop(self, slot: int, keep_row: bool = False) -> None:
        row, self._has_state[slot] = self._rows.pop(slot), False
        self._passing.discard(slot)
        self._free += [] if keep_row else [row]
