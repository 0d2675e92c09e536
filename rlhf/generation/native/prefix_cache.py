"""Decides which slot of the key-value store holds which token.

A token's keys and values depend only on the tokens before it, so a slot is named by its parent slot
and its identity, which is its id with any medium that it stands for. Samples with a common prefix, be it
a prompt, a system message, earlier turns or the same first words, walk through the same slots. A slot that
nobody holds stays until its room is needed.
"""

from collections import OrderedDict

import numpy as np

_ROOT = -1


class PrefixCache:
    """The KV cache's index, which finds a token's slot by its prefix."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.computed = np.zeros(capacity, dtype=np.bool_)
        self._slots: dict[tuple[int, int], int] = {}
        self._names: list[tuple[int, int]] = []  # by slot; slots past its end have never been used
        self._free: list[int] = []  # reserved once, and never named
        self._holders: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # oldest first

    @property
    def available(self) -> int:
        return self.capacity - len(self._names) + len(self._free) + len(self._idle)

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
            slot = self._slots[name] = self._take_slot()
            self._names[slot], self.computed[slot] = name, False
        self._holders[slot] += 1
        self._idle.pop(slot, None)
        return slot

    def reserve(self, count: int) -> list[int]:
        """Slots for tokens that are not known yet. Each must be given to `commit`."""
        return [self._take_slot() for _ in range(count)]

    def commit(self, parent: int, tokens: list[int], reserved: list[int]) -> list[int]:
        """Names reserved slots, which now hold `tokens` after `parent`, and returns the path to hold.

        A token that has a slot already keeps it. The path ends before one that is not computed.
        """
        path = []
        for index, (token, own) in enumerate(zip(tokens, reserved, strict=True)):
            name = parent, token
            parent = self._slots.setdefault(name, own)
            if parent == own:
                self._names[own], self.computed[own] = name, True
            elif self.computed[parent]:
                self._free.append(own)
                self._idle.pop(parent, None)
            else:
                self._free += reserved[index:]
                break
            self._holders[parent] += 1
            path.append(parent)
        return path

    def release(self, path: list[int]) -> None:
        """Lets go of a path. Its slots stay cached until their room is needed."""
        # Leaves go idle first, so a slot is never reused while a child still carries its number.
        for slot in reversed(path):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._idle[slot] = None

    def _take_slot(self) -> int:
        if self._free:
            return self._free.pop()
        if len(self._names) < self.capacity:
            self._names.append((_ROOT, _ROOT))
            self._holders.append(0)
            return len(self._names) - 1
        slot, _ = self._idle.popitem(last=False)
        del self._slots[self._names[slot]]
        return slot
