"""Which rows fit the model. A row is never cut: it is refused, or left out and counted."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlhf.episode import Task, Tokens, ids_of
from rlhf.errors import InputError


@dataclass(frozen=True)
class Limits:
    """The length and the vocabulary that a row must fit, and what happens to one that does not."""

    tokens: float
    reason: str  # where that limit comes from, and how to raise it
    drop: bool
    embedding_count: int

    def select(self, tasks: list[Task], inputs: list[list[Tokens]], what: str) -> list[int]:
        """The indices of the tasks whose inputs all fit. It also checks their vocabulary."""
        lengths = np.array([max(map(len, each), default=0) for each in inputs], float)
        fitting = self.fitting(tasks, lengths, what)
        for task, each in zip(tasks, inputs, strict=True):
            for tokens in each:
                self.check_vocabulary(task, tokens)
        return fitting

    def fitting(self, tasks: list[Task], lengths: NDArray[np.float64], what: str) -> list[int]:
        """The indices of the rows that fit. A longer one is an error, unless the recipe drops such rows."""
        too_long = np.flatnonzero(lengths > self.tokens)
        if len(too_long) and (not self.drop or len(too_long) == len(tasks)):
            way_out = ", or leave such rows out with data.overlong=drop" if len(too_long) < len(tasks) else ""
            raise InputError(
                f"The {what} in {tasks[too_long[0]].origin} is too long: {lengths[too_long[0]]:.0f} tokens, "
                f"where {self.tokens} fit ({len(too_long)} of {len(tasks)} rows are over). "
                f"{self.reason}{way_out}."
            )
        return np.flatnonzero(lengths <= self.tokens).tolist()

    def check_vocabulary(self, task: Task, tokens: Tokens) -> None:
        """Refuses a token that the model has no embedding for."""
        if ids_of(tokens).max(initial=0) >= self.embedding_count:
            raise InputError(f"{task.origin} has a token that the model lacks. Check its tokenizer.")
