"""An algorithm's name stands for these settings. Whatever the recipe states wins."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {
        "algorithm": {"advantage": "grpo", "aggregation": "seq_mean_token_mean", "kl_coef": 0.001},
        "rollout": {"samples_per_prompt": 8},
    },
    "rloo": {
        "algorithm": {"advantage": "rloo", "aggregation": "seq_mean_token_sum", "kl_in": "reward"},
        "rollout": {"samples_per_prompt": 4},
    },
}


def merge(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key; any other value, a list too, replaces the one below it."""
    merged = dict(base)
    for key, value in override.items():
        below = merged.get(key)
        merged[key] = merge(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return merged
