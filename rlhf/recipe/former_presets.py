"""The values that presets had in earlier releases. A run keeps those that it was started with."""

from typing import Any

from rlhf.recipe.presets import merge

_FORMER: dict[str, dict[str, Any]] = {
    "oreal": {"algorithm": {"oreal": {"min_weight": 0.0}}, "critic": {"warmup_steps": 10}},
    "archer": {
        "algorithm": {"whiten": False, "policy_updates": 3, "turns_per_update": 32},
        "critic": {"warmup_steps": 20},
    },
    "remax": {"algorithm": {"kl_coef": 0.05}},
    "dqo": {"algorithm": {"beta": 0.03}},
    "direct_advantage": {"algorithm": {"beta": 0.02}},
    "gere": {"algorithm": {"text_mix": {"anchor_weight": 100.0}}},
}


def has_changed(values: dict[str, Any]) -> bool:
    """Whether this recipe's preset had other values in an earlier release."""
    return _name(values) in _FORMER


def as_started(values: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Gives open keys their former values, where the run's stored recipe has those or lacks the key."""
    if _name(values) != _name(stored) or not has_changed(values):
        return values
    return merge(_kept(_FORMER[_name(values)], stored), values)


def _name(values: dict[str, Any]) -> str:
    return str(algorithm.get("name")) if isinstance(algorithm := values.get("algorithm"), dict) else ""


def _kept(former: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in former.items():
        found = stored.get(key, value)
        if isinstance(value, dict) and isinstance(found, dict):
            kept |= {key: inner} if (inner := _kept(value, found)) else {}
        elif found == value:
            kept[key] = value
    return kept
