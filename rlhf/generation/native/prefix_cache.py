"""Decides which slot of the key-value store holds which token.

A token's keys and values depend only on the tokens before it, so a slot is named by its parent slot
and its token id. Samples with a common prefix, be it a prompt, a system message, earlier turns or the
same first words, walk through the same slots. A slot that nobody holds stays until its room is needed.
"""

from collections import OrderedDict

import numpy as np

_ROOT = -1


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.computed = np.zeros(capacity, dtype=np.bool_)
        self._slots: dict[tuple[int, int], int] = {}
        self._names: list[tuple[int, int]] = []  # by slot; slots past its end have never been used
        self._holders: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # oldest first

    @property
    def available(self) -> int:
        return self.capacity - len(self._names) + len(self._idle)

    def cost(self, tokens: list[int]) -> int:
        """By how much holding a path for `tokens` would lower `available`."""
        slot = _ROOT
        for depth, token in enumerate(tokens):
            slot = self._slots.get((slot, token), _ROOT)
            if slot == _ROOT or not self._holders[slot]:
                return len(tokens) - depth
        return 0

    def hold(self, parent: int | None, token: int) -> int:
        """The slot for `token` after `parent`, which the caller holds already."""
        name = (_ROOT if parent is None else parent, token)
        slot = self._slots.get(name)
        if slot is None:
            slot = self._slots[name] = self._take_slot(name)
            self.computed[slot] = False
        self._holders[slot] += 1
        self._idle.pop(slot, None)
        return slot

    def release(self, path: list[int]) -> None:
        # Leaves go idle first, so a slot is never reused while a child still carries its number.
        for slot in reversed(path):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._idle[slot] = None

    def _take_slot(self, name: tuple[int, int]) -> int:
        if len(self._names) < self.capacity:
            self._names.append(name)
            self._holders.append(0)
            return len(self._names) - 1
        slot, _ = self._idle.popitem(last=False)
        del self._slots[self._names[slot]]
        self._names[slot] = name
        return slot
