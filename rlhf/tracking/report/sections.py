"""The order in which the report shows metrics."""

import re

from rlhf.tracking.metrics import ANY_OFFLINE_OBJECTIVE

# What says whether a run learns, and whether it is sound.
_KEY_METRICS = (
    "reward/mean",
    "eval/[^/]+/reward",
    f"{ANY_OFFLINE_OBJECTIVE}/(loss|accuracy)",
    f"eval/[^/]+/{ANY_OFFLINE_OBJECTIVE}/(loss|accuracy)",
    "rollout/response_tokens",
    "policy/entropy",
    "[^/]+/grad_norm",
    "policy/logprob_gap",
    "reward/constant_group_share",
    "rollout/truncated_share",
)
_FIRST_SECTIONS = ("reward", "eval", "rollout", "source", "policy", "critic", "speed", "memory")


def key_metrics(names: list[str]) -> list[str]:
    return [name for pattern in _KEY_METRICS for name in names if re.fullmatch(pattern, name)]


def in_sections(names: list[str]) -> list[tuple[str, list[str]]]:
    """By the first part of the name."""
    found: dict[str, list[str]] = {title: [] for title in _FIRST_SECTIONS}
    for name in names:
        found.setdefault(name.partition("/")[0] if "/" in name else "other", []).append(name)
    return [(title, members) for title, members in found.items() if members]
