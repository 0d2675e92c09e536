"""Finds a reward's function."""

import inspect
from collections.abc import Callable
from typing import Any

from rlhf.errors import InputError
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards import rules
from rlhf.user_code import instance_of, load_named

RewardFunction = Callable[..., Any]


def load_function(settings: RewardSettings) -> RewardFunction:
    """Loads a reward's function. It imports only what that needs, since each process does so again."""
    if settings.code is not None:
        return _own_function(load_named(settings.code, "reward"), settings)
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


def _own_function(code: RewardFunction, settings: RewardSettings) -> RewardFunction:
    if not (settings.factory or inspect.isclass(code)):
        if "Callable" in str(getattr(code, "__annotations__", {}).get("return")):
            raise InputError(
                f"'{settings.title}' returns a function. Name it under 'factory', not 'function'."
            )
        return code
    made = instance_of(code, "reward", **settings.options if settings.factory else {})
    if not callable(made):
        fix = "Give the class a __call__." if inspect.isclass(code) else "Name a reward under 'function'."
        raise InputError(f"The reward '{settings.title}' makes {made!r:.60}, which cannot be called. {fix}")
    return made
