"""A recipe as it is written in Python, turned into the plain values that a file would hold."""

import inspect
import os
from collections import Counter
from collections.abc import Mapping
from datetime import date
from fnmatch import fnmatchcase
from typing import Any

from rlhf.errors import InputError
from rlhf.given import Given
from rlhf.recipe.paths import CODE_KEYS, DATA_SETS, SHORTHANDS, expand_shorthand
from rlhf.recipe.section import Section
from rlhf.user_code import name_of

_DATA = (*DATA_SETS, *(key for key, inner in SHORTHANDS.items() if f"{key}.{inner}" in DATA_SETS))
_TOOLS = ("agent.tools.#", "agent.#.tools.#")


def plain_values(value: Any, key: str = "") -> Any:
    """A copy in which code and rows are `Given`, and shorthands are written out."""
    if _matches(key, _DATA) and _holds_rows(value):
        return expand_shorthand(key, Given(value, "rows"))
    if callable(value) or (
        _matches(key, _TOOLS) and not isinstance(value, str | Mapping | int | float | None)
    ):
        return _code(value, key)
    if isinstance(value, Section):
        fields, stated = type(value).model_fields, value.model_fields_set
        value = {name: each for name, each in value if name in stated or each != fields[name].default}
    if isinstance(value, Mapping):
        below = {name: f"{key}.{str(name).replace('.', '_')}".lstrip(".") for name in value}
        return {name: plain_values(each, below[name]) for name, each in value.items()}
    if isinstance(value, list | tuple):
        items = [plain_values(each, f"{key}.{index}") for index, each in enumerate(value)]
        return _numbered(items) if key == "rewards" else expand_shorthand(key, items)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy's numbers
    if not isinstance(value, str | int | float | date | bytes | set | None):  # all that YAML has
        raise _not_plain(value, key)
    return expand_shorthand(key, value)


def _matches(key: str, patterns: Any) -> bool:
    parts = key.split(".")
    return any(
        len(wanted := each.replace("#", "[0-9]*").split(".")) == len(parts)
        and all(map(fnmatchcase, parts, wanted))
        for each in patterns
    )


def _holds_rows(value: Any) -> bool:
    """Paths, and sections of the recipe, do not."""
    if isinstance(value, list | tuple):
        return not (value and all(isinstance(each, str | os.PathLike) for each in value))
    is_table = hasattr(value, "column_names") or hasattr(value, "__arrow_c_stream__")
    return is_table and not isinstance(value, Section)


def _code(code: Any, key: str) -> Any:
    given = Given(code)
    if _matches(key, ("rewards", "rewards.#")):
        return [{"function": given}] if key == "rewards" else {"function": given}
    if _matches(key, ("agent", "agent.#")):
        is_environment = inspect.isclass(code) and hasattr(code, "reset")
        return {"environment" if is_environment else "function": given}
    if not _matches(key, CODE_KEYS) or key.endswith("script"):
        raise _not_plain(code, key)
    return given


def _numbered(rewards: list[Any]) -> list[Any]:
    """Lambdas, and closures from one factory, share their name."""
    seen = Counter[str]()
    for each in rewards:
        if isinstance(each, dict) and isinstance(each.get("function"), Given) and not each.get("id"):
            seen[name := name_of(each["function"])] += 1
            each |= {"id": f"{name}_{seen[name]}"} if seen[name] > 1 else {}
    return rewards


def _not_plain(value: Any, key: str) -> InputError:
    return InputError(
        f"{key or 'The recipe'}: an object of type {type(value).__name__} cannot be stored with the run. "
        "Give text, numbers, lists or dictionaries. Data may also be a list of rows or a data set, and a "
        "function can hold other objects in its closure."
    )
