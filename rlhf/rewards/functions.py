"""Finds a reward's function."""

from collections.abc import Callable
from typing import Any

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
