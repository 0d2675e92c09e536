"""Finds a reward's function, and works out from its signature what to pass it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.episode import Task
from rlhf.errors import InputError
from rlhf.recipe.rewards import RewardSettings
from rlhf.user_code import load_named

RewardFunction = Callable[..., Any]

# These win over a column of the same name, which is still there in `row`.
PROVIDED = ("response", "raw_response", "prompt", "answer", "finish", "row", "episode")


class RewardFailure(Exception):
    """A reward gave no usable value for one episode."""


def load_function(settings: RewardSettings) -> RewardFunction:
    if settings.name == "unit_tests":
        from rlhf.rewards.unit_tests import make_reward

        return make_reward(settings)
    if settings.function is None:
        from rlhf.rewards.math_answer import score

        return score
    return load_named(settings.function, "reward")


def source_file(settings: RewardSettings) -> Path | None:
    return Path(settings.function.rpartition(":")[0]) if settings.function else None


def checked_value(result: Any) -> float | None:
    """None means that the reward does not apply."""
    if result is None:
        return None
    if isinstance(result, str | bytes) or not hasattr(result, "__float__"):
        raise RewardFailure(f"returned {result!r:.60}, not a number or None")
    if not math.isfinite(value := float(result)):
        raise RewardFailure(f"returned {value}")
    return value


@dataclass(frozen=True)
class Signature:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    takes_everything: bool

    @classmethod
    def of(cls, function: RewardFunction, label: str) -> "Signature":
        parameters = inspect.signature(function).parameters.values()
        if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
            raise InputError(f"The reward '{label}' is called by name, so remove the '/' from its signature.")
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        return cls(
            required=tuple(each.name for each in named if each.default is each.empty),
            optional=tuple(each.name for each in named if each.default is not each.empty),
            takes_everything=any(each.kind is each.VAR_KEYWORD for each in parameters),
        )

    def arguments(self, task: Task, provided: dict[str, Any]) -> dict[str, Any]:
        """A required column that this row lacks is None; an optional one keeps its default."""
        present = {name: value for name, value in (task.row | provided).items() if value is not None}
        optional = present if self.takes_everything else [name for name in self.optional if name in present]
        return {name: present.get(name) for name in (*self.required, *optional)}
