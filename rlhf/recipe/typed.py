"""`rlhf.Recipe`: a recipe that a program builds and changes."""

from typing import Any

from rlhf.recipe import schema
from rlhf.recipe.from_python import plain_values
from rlhf.recipe.presets import merge


class Recipe(schema.Recipe):
    """All the settings of a run, validated. It takes the keys and shorthands of a recipe's file."""

    _written: dict[str, Any]
    _as_made: dict[str, Any]

    def __init__(self, **keys: Any) -> None:
        super().__init__(**(written := plain_values(keys)))
        self._written, self._as_made = written, plain_values(self)

    def as_written(self) -> dict[str, Any]:
        """What was stated or changed since, and none of the preset's values: the algorithm may change."""
        return merge(plain_values(self._written), _changed(self._as_made, plain_values(self)))


def _changed(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in now.items() if not _is_same(before.get(key, ...), value)}
    are_sections = [
        key for key in changed if isinstance(before.get(key), dict) and isinstance(now[key], dict)
    ]
    return changed | {key: _changed(before[key], now[key]) for key in are_sections}


def _is_same(before: Any, now: Any) -> bool:
    """Two given objects may have one name."""
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(_is_same, before, now))
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(_is_same(before[key], now[key]) for key in now)
    return bool(before == now) and getattr(before, "value", None) is getattr(now, "value", None)
