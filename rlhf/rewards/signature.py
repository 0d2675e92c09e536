"""Works out from the signature of a user's function what to pass it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhf.episode import Task
from rlhf.errors import InputError


@dataclass(frozen=True)
class Signature:
    """The parameters that a user's function takes by name."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    takes_everything: bool

    @classmethod
    def of(cls, function: Callable[..., Any], subject: str, by_position: int = 0) -> "Signature":
        """What is left to pass by name, after the first `by_position` arguments. `subject` opens an error."""
        everything = enumerate(inspect.signature(function).parameters.values())
        parameters = [each for n, each in everything if n >= by_position or each.kind >= each.KEYWORD_ONLY]
        if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
            raise InputError(f"{subject} is called by name, so remove the '/' from its signature.")
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        return cls(
            required=tuple(each.name for each in named if each.default is each.empty),
            optional=tuple(each.name for each in named if each.default is not each.empty),
            takes_everything=any(each.kind is each.VAR_KEYWORD for each in parameters),
        )

    def arguments(self, task: Task, provided: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments. A required one that the row lacks is None, and an optional one left out."""
        present = {name: value for name, value in (task.row | provided).items() if value is not None}
        optional = present if self.takes_everything else [name for name in self.optional if name in present]
        return {name: present.get(name) for name in (*self.required, *optional)}
