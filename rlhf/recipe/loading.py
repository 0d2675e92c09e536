"""From a file, the files that it extends and `key=value` overrides to one validated recipe."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rlhf.errors import InputError
from rlhf.masking import is_secret, remember
from rlhf.recipe import typed
from rlhf.recipe.data import ReadSettings
from rlhf.recipe.former_presets import as_started, has_changed
from rlhf.recipe.from_python import plain_values
from rlhf.recipe.paths import absolute, expand_shorthand, resolve_paths
from rlhf.recipe.presets import merge
from rlhf.recipe.renamed import rename_keys
from rlhf.recipe.schema import Recipe
from rlhf.recipe.secrets import Place, places, secrets_in
from rlhf.recipe.stored import RECIPE_FILE, follow_move, has_moved, read_stored
from rlhf.recipe.variables import FILLED_IN, REFERENCE, substituted, variables_in
from rlhf.recipe.yaml_text import MAX_BYTES, parse_yaml
from rlhf.storage import as_path, is_url

Source = str | os.PathLike[str] | Mapping[str, Any] | Recipe
_UNION_MEMBER = re.compile(r"constrained-str$|list\[")  # pydantic adds these to a key
_LENGTHS = {"steps": "data_epochs", "data_epochs": "steps"}  # stating one replaces the other


def load_recipe(source: Source, overrides: Iterable[str] = (), as_written: tuple[str, ...] = ()) -> Recipe:
    """Read a recipe. Paths in a file start at its folder, and all others at the current one.

    The paths under the keys `as_written` are left relative if they are.
    """
    if isinstance(overrides, str | Mapping):
        raise InputError("Overrides should be a list of texts, as in ['train.steps=5'].")
    if isinstance(source, str | os.PathLike):
        origin, name = os.fspath(source), Path(source).stem
        values = _read_with_bases(Path(absolute(origin, Path.cwd())), (), as_written)
    elif isinstance(source, Mapping | Recipe):
        origin, name = "The recipe", "run"
        written = source.as_written() if isinstance(source, typed.Recipe) else plain_values(source)
        values = _with_bases(written, Path.cwd() / "the recipe", (), as_written)
    else:
        raise InputError(f"A recipe should be a file's path, a dictionary or a Recipe, not {source!r:.60}.")
    for override in overrides:
        stated: dict[str, Any] = {}
        _apply_override(stated, override)
        _drop_other_length(values, stated)
        _apply_override(values, override)
        rename_keys(values, old_wins=True)
        resolve_paths(values, Path.cwd(), as_written)
    values = {key: value for key, value in values.items() if value is not None}  # as in eval=null
    values.setdefault("output_dir", f"runs/{name}")
    resolve_paths(values, Path.cwd(), as_written)
    if isinstance(values.get("agent"), dict):
        values["agent"] = [values["agent"]]
    values = as_started(values, _stored_before(values)) if has_changed(values) else values
    remember(secrets_in(values))
    try:
        return _with_variables(values)
    except ValidationError as error:
        raise InputError(f"{origin}: " + "\n".join(map(_explain, error.errors()))) from None


def _stored_before(values: dict[str, Any]) -> dict[str, Any]:
    """The recipe of the run in `output_dir`, or else of the one that is forked."""
    train = values["train"] if isinstance(values.get("train"), dict) else {}
    for text, levels in ((values["output_dir"], 0), (train.get("resume"), 2)):
        if isinstance(text, str) and text not in ("auto", "never"):
            with suppress(InputError, OSError, IndexError):  # the run itself reports these
                folder = as_path(substituted(text, "output_dir"))
                if stored := read_stored([folder, *folder.parents][levels]):
                    return stored
    return {}


def validate_saved(values: dict[str, Any], origin: Path) -> Recipe:
    """A recipe that a run has saved. Keys that were added since then get their defaults."""
    try:
        return Recipe.model_validate(as_started(values, values))
    except ValidationError as error:
        problem = _explain(error.errors()[0])
        raise InputError(f"The recipe that is saved in {origin} is damaged. Restore it. {problem}") from None


def _with_variables(values: dict[str, Any]) -> Recipe:
    """Fills in the environment's variables. Text that may be a secret is left out of the saved form."""
    parsed: list[tuple[Place, str]] = []  # read as YAML, each with its text
    private: list[tuple[Place, Any]] = []  # filled in only after the saved form is made
    for place in places(values):
        if not (isinstance(place.value, str) and (names := variables_in(place.value))):
            continue
        text = substituted(place.value, str(place))
        is_named_secret = place.is_secret(text) or any(is_secret(name, text) for name in names)
        value = text if "args" in place.path else _as_yaml(text, place)
        if isinstance(value, list) and place.is_free_form:
            private.append((place, value))
        elif not (isinstance(value, str) or is_named_secret):
            parsed.append((place, text))
            place.put(value)
        elif is_named_secret or place.is_free_form or is_url(text):
            private.append((place, text))
        else:
            place.put(text)
    try:
        saved = Recipe.model_validate(values)
    except ValidationError as error:  # such as a number for `tracking.name`
        wants_text = [each["loc"] for each in error.errors() if each["type"] == "string_type"]
        for place, text in parsed:
            if any(place.path == location[: len(place.path)] for location in wants_text):
                place.put(text)
        saved = Recipe.model_validate(values)
    if not private:
        return saved
    saved = saved.model_copy(deep=True)
    for place, value in private:
        place.put(value)
    remember(secrets_in(values))
    recipe = Recipe.model_validate(values, context=FILLED_IN)
    recipe._with_variables = saved
    return recipe


def _as_yaml(text: str, place: Place) -> Any:
    """A value that is only a variable may be a number, a truth value, null or a list."""
    if REFERENCE.fullmatch(place.value) and re.fullmatch(
        r"(?!0\d)[-+.\deE]+|true|false|null|\[.*\]", text, re.I
    ):
        return parse_yaml(text, str(place))
    return text


def load_read_settings(overrides: Iterable[str]) -> ReadSettings:
    """For `rlhf data`, where `data.` may be left off a key."""
    values: dict[str, Any] = {}
    for override in overrides:
        _apply_override(values, override.removeprefix("data."))
    try:
        return ReadSettings.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None


def _read_with_bases(
    path: Path, extended_by: tuple[Path, ...], as_written: tuple[str, ...]
) -> dict[str, Any]:
    if path in extended_by:
        raise InputError(f"{path} ends up extending itself. Remove one 'extends'.")
    try:
        with path.open("rb") as file:
            values = parse_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        named_by = f", which {extended_by[-1].name} extends" if extended_by else ""
        raise InputError(f"Cannot read the recipe {path}{named_by}: {error.strerror}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold keys such as 'model:' and 'data:'. `rlhf init` writes one.")
    train = values.get("train")
    if (
        path.name == RECIPE_FILE
        and isinstance(train, dict)
        and train.get("data_epochs")
        and read_stored(path.parent)
    ):
        train.pop("steps", None)  # the run has worked them out, and other settings may give others
    return _with_bases(values, path, extended_by, as_written)


def _with_bases(
    values: dict[str, Any], path: Path, extended_by: tuple[Path, ...], as_written: tuple[str, ...]
) -> dict[str, Any]:
    # A heading whose keys are all commented out says nothing.
    values = {
        k: each for k, each in values.items() if each is not None or k in ("agent", "critic", "cluster")
    }
    rename_keys(values)
    if has_moved(path):
        follow_move(values, path.parent)
    resolve_paths(values, path.parent, as_written)
    base = values.pop("extends", None)
    if base is None:
        return values
    if not isinstance(base, str):
        raise InputError(f"{path}: 'extends' should be the path of one recipe.")
    extended = Path(absolute(substituted(base, "extends"), path.parent))
    below = _read_with_bases(extended, (*extended_by, path), as_written)
    _drop_other_length(below, values)
    return merge(below, values)


def _drop_other_length(below: dict[str, Any], above: dict[str, Any]) -> None:
    if isinstance(below.get("train"), dict) and isinstance(above.get("train"), dict):
        for key, other in _LENGTHS.items():
            if above["train"].get(key) is not None:
                below["train"].pop(other, None)


def _apply_override(values: dict[str, Any], override: str) -> None:
    """`train.steps=5` sets a key, `rewards.0.weight=2` reaches into a list, and the value is YAML."""
    dotted, equals, text = override.partition("=")
    keys = dotted.split(".")
    if not equals or not all(keys):
        start = re.split(r"[:\s]", dotted)[0]  # the rest may be a secret
        raise InputError(f"The override '{start}' should have the form key=value, as in train.steps=5.")
    value = expand_shorthand(dotted, parse_yaml(text, f"The override of '{dotted}'"))
    node: Any = values
    for depth, name in enumerate(keys):
        key: Any = name
        if isinstance(node, list):
            if not name.isdecimal() or int(name) >= len(node):
                parent = ".".join(keys[:depth])
                raise InputError(f"'{dotted}': {parent} is a list of {len(node)}, counted from 0.")
            key = int(name)
        below = node[key] if isinstance(node, list) else node.get(key)
        if depth < len(keys) - 1:
            node[key] = below if isinstance(below, dict | list) else {}
            node = node[key]
        else:
            node[key] = merge(below, value) if isinstance(below, dict) and isinstance(value, dict) else value


def _explain(error: ErrorDetails) -> str:
    key = ".".join(str(part) for part in error["loc"] if not _UNION_MEMBER.match(str(part)))
    if error["type"] == "missing":
        return f"'{key}' is missing. Add it."
    if error["type"] == "value_error":
        problem = error["msg"].removeprefix("Value error, ")
    elif error["type"] == "model_type":
        problem = f"should be a section of keys, not {error['input']!r:.80}."
    else:
        problem = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}."
        if key == "train.warmup_steps" and isinstance(error["input"], float):
            problem += " A share of the steps is 'warmup_ratio'."
        if error["type"] in ("int_type", "float_type", "bool_type") and isinstance(error["input"], str):
            problem += " Write it without quotes, units or commas."
    return f"{key}: {problem}" if key else problem
