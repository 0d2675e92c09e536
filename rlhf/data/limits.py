"""Which rows fit the model. A row is never cut: it is refused, or left out and counted."""

from dataclasses import dataclass

from rlhf.episode import Task, Tokens
from rlhf.errors import InputError


@dataclass(frozen=True)
class Limits:
    tokens: float
    reason: str  # where that limit comes from, and how to raise it
    drop: bool
    embedding_count: int

    def select(self, tasks: list[Task], inputs: list[list[Tokens]], what: str) -> list[int]:
        """The indices of the tasks whose inputs all fit."""
        lengths = [max(map(len, each)) for each in inputs]
        too_long = [index for index, length in enumerate(lengths) if length > self.tokens]
        if too_long and (not self.drop or len(too_long) == len(tasks)):
            way_out = ", or leave such rows out with data.overlong=drop" if len(too_long) < len(tasks) else ""
            raise InputError(
                f"The {what} in {tasks[too_long[0]].origin} is too long: {lengths[too_long[0]]} tokens, "
                f"where {self.tokens} fit ({len(too_long)} of {len(tasks)} rows are over). "
                f"{self.reason}{way_out}."
            )
        for task, each in zip(tasks, inputs, strict=True):
            if any(tokens.max(initial=0) >= self.embedding_count for tokens in each):
                raise InputError(f"{task.origin} has a token that the model lacks. Check its tokenizer.")
        return [index for index, length in enumerate(lengths) if length <= self.tokens]
