"""Keys that have a better name now. The old ones keep working in files, overrides and stored recipes."""

from typing import Any

from rlhf.errors import InputError

RENAMED = {
    "algorithm": {"correction": "importance_correction", "replay_prioritised": "replay_prioritized"},
    "train": {"final_rate_share": "min_lr_ratio"},
}


def rename_keys(values: dict[str, Any], old_wins: bool = False) -> None:
    """Gives a recipe's keys their present names, in place. `old_wins` is for just after an override."""
    for section in RENAMED:
        if isinstance(values.get(section), dict):
            values[section] = with_new_names(section, values[section], old_wins)


def with_new_names(section: str, values: dict[str, Any], old_wins: bool = False) -> dict[str, Any]:
    """A copy of one section with the present names."""
    values = dict(values)
    for old, new in RENAMED[section].items():
        if old in values and new in values and not old_wins:
            raise InputError(f"{section}: '{old}' is the old name of '{new}'. Keep only one of them.")
        if old in values:
            values[new] = values.pop(old)
    return values
