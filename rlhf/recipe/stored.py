"""The recipe that a run keeps in its folder. Its paths are absolute, and the folder may have moved since."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.errors import InputError
from rlhf.recipe.paths import PATH_KEYS, file_of, matching_files, strings_at
from rlhf.recipe.yaml_text import dump_yaml, parse_yaml
from rlhf.storage import is_url

RECIPE_FILE, FORK_FILE = "recipe.yaml", "fork.json"
_HEADER = "# The resolved recipe of this run, written by rlhf."


def stored_text(values: dict[str, Any]) -> str:
    """The YAML text in which a run keeps its recipe."""
    return f"{_HEADER}\n{dump_yaml(values)}"


def read_stored(run: Path) -> dict[str, Any] | None:
    """A run's stored recipe, as it was written. None if the folder is no run's."""
    file = run / RECIPE_FILE
    if not (file.is_file() and _HEADER.encode() in (data := file.read_bytes()).partition(b"\n")[0]):
        return None
    if not isinstance(values := parse_yaml(data, str(file)), dict):
        raise InputError(f"{file} has lost its settings. Restore it, or choose another output_dir.")
    return values


def flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    """A recipe's values by their dotted keys."""
    if isinstance(value, list) and any(isinstance(item, dict) or str(item).startswith("/") for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix.removesuffix("."): value}
    return {
        k: leaf for name, item in value.items() for k, leaf in flattened(item, f"{prefix}{name}.").items()
    }


def has_moved(file: Path) -> bool:
    """True for the recipe of a run that was moved or copied, and false where a user changed `output_dir`."""
    run = file.parent
    if file.name != RECIPE_FILE or not ((run / "metrics.jsonl").exists() or (run / "checkpoints").exists()):
        return False
    stated = str((read_stored(run) or {}).get("output_dir", run))
    if stated == str(run) or not (stated.startswith(("/", "$")) or is_url(stated)):
        return False
    with suppress(OSError, ValueError, KeyError, TypeError):  # resuming names a damaged checkpoint
        newest = max(run.glob("checkpoints/step-*/state.json"))
        return not _is_same(json.loads(newest.read_text())["recipe"]["output_dir"], run)
    return True


def follow_move(values: dict[str, Any], run: Path) -> None:
    """Rewrites a stored recipe for a run that is now in `run`, perhaps with the whole project around it."""
    origin = str(values.get("output_dir"))
    for pattern in PATH_KEYS:
        for parent, key in strings_at(values, pattern.split(".")):
            parent[key] = _moved_along(parent[key], origin, run)
    values["output_dir"] = str(run)


def find_beside(path: str, run: Path) -> str:
    """Where a file that the run used is now."""
    return _moved_along(path, str((read_stored(run) or {}).get("output_dir")), run)


def _moved_along(path: str, origin: str, run: Path) -> str:
    """Its twin at the same place relative to the run, if the path is gone or the whole project was copied."""
    if not (path.startswith("/") and origin.startswith("/")) or is_url(run):
        return path
    twin = os.path.normpath(run.absolute() / os.path.relpath(path, origin))
    return twin if _exists(twin) and (run.name == Path(origin).name or not _exists(path)) else path


def _exists(path: str) -> bool:
    return file_of(path).exists() or bool(matching_files(file_of(path)))


def _is_same(folder: str, other: Path) -> bool:
    return Path(folder).exists() and other.samefile(folder)
