"""Finds a reward's function, and works out from its signature what to pass it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.episode import Task
from rlhf.errors import InputError
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards import rules
from rlhf.user_code import load_named

RewardFunction = Callable[..., Any]


def load_function(settings: RewardSettings) -> RewardFunction:
    """Imports only what this reward needs, since each of its processes does so again."""
    if settings.function is not None:
        return load_named(settings.function, "reward")
    if settings.name == "unit_tests":
        from rlhf.rewards.unit_tests import make_reward

        return make_reward(settings)
    if settings.name == "math":
        from rlhf.rewards.math_answer import score

        return score
    if settings.json_schema is not None:
        from rlhf.rewards.json_schema import schema_rule

        return schema_rule(settings.json_schema, settings.title)
    if settings.regex is not None:
        return rules.regex_rule(settings.regex, settings.raw, settings.title)
    return rules.exact_match if settings.length is None else rules.length_rule(settings.length)


def source_file(settings: RewardSettings) -> Path | None:
    return Path(settings.function.rpartition(":")[0]) if settings.function else None


@dataclass(frozen=True)
class Signature:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    takes_everything: bool

    @classmethod
    def of(cls, function: RewardFunction, label: str, by_position: int = 0) -> "Signature":
        """What is left to pass by name, after the first `by_position` arguments."""
        everything = enumerate(inspect.signature(function).parameters.values())
        parameters = [each for n, each in everything if n >= by_position or each.kind >= each.KEYWORD_ONLY]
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
