"""Which groups may start, and which a step trains on, so that none grows too old and none is dropped.

A group that starts before step t samples from version t - 1 or later, so it is due by step t + staleness.
A step takes finished groups, those due first. It waits for a slow one only if later steps could no longer
hold all that are due by then. With 2 groups a step and a staleness of 1, and finished groups in capitals:

    step 1    a B C d      takes B C, and e f start
    step 2    a D E F      waits for a, which is due; a step without it would lose it
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice


@dataclass
class StalenessWindow:
    """Decides which groups may start and which a step takes, within the limit on staleness."""

    groups_per_step: int
    staleness: int

    def __post_init__(self) -> None:
        self._due: dict[int, int] = {}  # by group, from its start until it is taken
        self._counts = Counter[int]()  # by the step when they are due
        self._finished = defaultdict[int, set[int]](set)  # the same

    @property
    def groups(self) -> list[int]:
        return sorted(self._due)

    def room(self, steps_left: int) -> int:
        """How many more groups may start: at most `staleness` + 1 batches are running or waiting."""
        return min(self.staleness + 1, steps_left) * self.groups_per_step - len(self._due)

    def start(self, group: int, step: int) -> None:
        """Notes a group that starts in this step, and so the step by which it is due."""
        self._due[group] = step + self.staleness
        self._counts[step + self.staleness] += 1

    def finish(self, group: int) -> None:
        """Marks a group as ready to be trained on."""
        self._finished[self._due[group]].add(group)

    def remove(self, group: int) -> None:
        """Forgets a group, which leaves room for another."""
        due = self._due.pop(group)
        self._finished[due].discard(group)
        self._counts[due] -= 1
        if not self._counts[due]:
            del self._counts[due], self._finished[due]

    def take(self, step: int) -> list[int] | None:
        """The groups of that step in the order of their ids, or None if it has to wait."""
        started = finished = 0
        for due in sorted(self._counts):
            started, finished = started + self._counts[due], finished + len(self._finished[due])
            if started - finished > (due - step) * self.groups_per_step:
                return None
        if finished < self.groups_per_step:
            return None
        in_order = (group for due in sorted(self._counts) for group in sorted(self._finished[due]))
        taken = sorted(islice(in_order, self.groups_per_step))
        for group in taken:
            self.remove(group)
        return taken
