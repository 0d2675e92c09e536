"""Splits a share off the training data. A task's side follows from its prompt alone.

So repeats stay together, and no task changes sides with the seed, the order of the rows, or new rows.
"""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from rlhf.data.columns import Table
from rlhf.data.repeats import task_keys
from rlhf.episode import Task
from rlhf.errors import InputError


@dataclass(frozen=True)
class HeldOut:
    """The rows that are split off the training data for evaluation."""

    table: Table
    places: NDArray[np.float64]  # of its rows, from 0 to 1; a share takes those below it

    @classmethod
    def split(cls, table: Table, tasks: list[Task], share: float) -> tuple[list[Task], "HeldOut"]:
        """The tasks to train on, and the others."""
        places = task_keys(tasks) / 2.0**64
        if (is_held := places < share).all():
            raise InputError(f"held_out: {share} leaves nothing of {table.path} to train on. Lower it.")
        rows = [(task.origin, task.row) for task in compress(tasks, is_held)]
        table.notes.append(f"{table.path.name}: {len(rows)} of {len(tasks)} rows are held out")
        return list(compress(tasks, ~is_held)), cls(replace(table, rows=rows, notes=[]), places[is_held])

    def share(self, share: float) -> Table:
        """The held-out rows that make up this share of the data."""
        if not (rows := list(compress(self.table.rows, self.places < share))):
            raise InputError(f"held_out: {share} takes no row of {self.table.path}. Raise it, or add rows.")
        return self.table.with_rows(rows)
