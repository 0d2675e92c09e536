"""Decides which slot of the key-value store holds which token.

A token's keys and values depend only on the tokens before it, so a slot is named by its parent slot
and its identity, which is its id with any medium that it stands for. Samples with a common prefix, be it
a prompt, a system message, earlier turns or the same first words, walk through the same slots. A slot that
nobody holds stays until its room is needed.
"""

import numpy as np

from rlhf.models.attention.tree import Indices

_ROOT = -1
_RUN = 128  # tokens that one lookup finds, so that a long episode's next turn does not walk it all again
_SORTED_AT_ONCE = 2**16
_RunName = tuple[int, tuple[int, ...]]


class PrefixCache:
    """The KV cache's index, which finds a token's slot by its prefix."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.available = capacity
        self.computed = np.zeros(capacity, dtype=np.bool_)
        self._slots: dict[tuple[int, int], int] = {}
        self._names: list[tuple[int, int]] = []  # by slot; slots past its end have never been used
        self._runs: dict[_RunName, Indices] = {}
        self._run_ending_at: dict[int, _RunName] = {}
        self._free: list[int] = []  # reserved once, and never named
        self._holders = np.zeros(capacity, np.int32)
        self._idle_since, self._clock = np.zeros(capacity, np.int64), 0  # it is 0 for a slot that is not idle
        self._oldest: list[tuple[int, int]] = []  # idle slots with their times, the oldest last

    def find(self, tokens: list[int]) -> Indices:
        """The slots of the longest prefix of `tokens` that has any."""
        found, slot = [np.zeros(0, np.int64)], _ROOT
        for start in range(0, len(tokens), _RUN):
            name = slot, tuple(tokens[start : start + _RUN])
            if (run := self._runs.get(name)) is None:
                walked = []
                for token in name[1]:
                    if (slot := self._slots.get((slot, token), _ROOT)) == _ROOT:
                        break
                    walked.append(slot)
                run = np.array(walked, np.int64)
            found.append(run)
            if len(run) < _RUN:
                break
            self._runs[name], self._run_ending_at[slot := int(run[-1])] = run, name
        return np.concatenate(found)

    def count_held(self, path: Indices) -> int:
        """How many of these slots would cost nothing more to hold."""
        return int(np.count_nonzero(self._holders[path]))

    def hold_path(self, path: Indices) -> None:
        """Holds what `find` gave."""
        self.available -= len(path) - self.count_held(path)
        self._holders[path] += 1
        self._idle_since[path] = 0

    def hold(self, parent: int | None, token: int) -> int:
        """The slot for `token` after `parent`, which the caller holds already."""
        name = (_ROOT if parent is None else parent, token)
        slot = self._slots.get(name)
        if slot is None:
            slot = self._slots[name] = self._take_slot()
            self._names[slot], self.computed[slot] = name, False
        self._hold(slot)
        return slot

    def reserve(self, count: int) -> list[int]:
        """Slots for tokens that are not known yet. Each must be given to `commit`."""
        self.available -= count
        return [self._take_slot() for _ in range(count)]

    def commit(self, parent: int, tokens: list[int], reserved: list[int]) -> list[int]:
        """Names reserved slots, which now hold `tokens` after `parent`, and returns the path to hold.

        A token that has a slot already keeps it. The path ends before one that is not computed.
        """
        path = []
        self.available += len(reserved)
        for index, (token, own) in enumerate(zip(tokens, reserved, strict=True)):
            name = parent, token
            parent = self._slots.setdefault(name, own)
            if parent == own:
                self._names[own], self.computed[own] = name, True
            elif self.computed[parent]:
                self._free.append(own)
            else:
                self._free += reserved[index:]
                break
            self._hold(parent)
            path.append(parent)
        return path

    def release(self, path: Indices) -> None:
        """Lets go of a path. Its slots stay cached until their room is needed."""
        self._holders[path] -= 1
        # Leaves go idle first, so a slot is never reused while a child still carries its number.
        idle = path[self._holders[path] == 0][::-1]
        self._idle_since[idle] = self._clock + 1 + np.arange(len(idle))
        self._clock, self.available = self._clock + len(idle), self.available + len(idle)

    def _hold(self, slot: int) -> None:
        if not self._holders[slot]:
            self.available, self._idle_since[slot] = self.available - 1, 0
        self._holders[slot] += 1

    def _take_slot(self) -> int:
        if self._free:
            return self._free.pop()
        if len(self._names) < self.capacity:
            self._names.append((_ROOT, _ROOT))
            return len(self._names) - 1
        slot = self._longest_idle()
        self._idle_since[slot] = 0
        del self._slots[self._names[slot]]
        if name := self._run_ending_at.pop(slot, None):
            del self._runs[name]
        return slot

    def _longest_idle(self) -> int:
        while True:
            if not self._oldest:
                idle = np.flatnonzero(self._idle_since)
                idle = idle[np.argsort(self._idle_since[idle])[:_SORTED_AT_ONCE]][::-1]
                self._oldest = list(zip(idle.tolist(), self._idle_since[idle].tolist(), strict=True))
            slot, since = self._oldest.pop()
            if self._idle_since[slot] == since:  # or it has been held meanwhile
                return slot
