"""Makes a recipe's paths absolute, so that it means the same from any folder and in any process."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.errors import InputError
from rlhf.given import PREFIX
from rlhf.recipe.agent import PYTHON_TOOL, SUITES
from rlhf.recipe.variables import UnsetVariable, substituted, variables_in
from rlhf.storage import is_url
from rlhf.user_code import is_reference, needs_no_file

SEEDS = "seeds:"  # in place of a file, as in seeds:0..999


def absolute(path: str, folder: Path) -> str:
    """Resolves a local path against the recipe's folder."""
    if "://" in path:
        raise InputError(f"'{path}' is a URL. Give a path on this machine.")
    return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on ~name)


def file_of(path: str) -> Path:
    """The path itself, or the FILE.py of FILE.py:NAME."""
    return Path(re.sub(r"(?<=\.py):\w+$", "", path))


def folder_or_hub_name(path: str, folder: Path) -> str:
    """Makes a model's path absolute, unless it is a name on the hub."""
    is_folder = path.startswith((".", "/", "~")) or path.count("/") > 1 or (folder / path).is_dir()
    return absolute(path, folder) if is_folder else path


def _path_or_url(path: str, folder: Path) -> str:
    if path.startswith("file://"):
        return absolute(path.removeprefix("file://"), folder)
    return path.rstrip("/") if is_url(path) else absolute(path, folder)


def _unless(*keywords: str, resolve: Callable[[str, Path], str] = absolute) -> Callable[[str, Path], str]:
    return lambda path, folder: path if path in keywords else resolve(path, folder)


def is_hub_data(path: str, folder: Path) -> bool:
    """`owner/name`, unless it has a file's ending or starts in a folder here: a typo must not go online."""
    looks_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", path, re.ASCII)
    has_ending = re.search(r"\.[A-Za-z]+$", path)
    return bool(looks_like_one) and not has_ending and not (folder / path.partition("/")[0]).exists()


def matching_files(path: Path) -> list[Path]:
    """The file itself, or what it matches as a glob. Brackets in a folder that exists are no pattern."""
    if path.is_file():
        return [path]
    root = next(folder for folder in path.parents if folder.is_dir())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden files)
    return sorted(root / name for name in names if (root / name).is_file())


def _data(path: str, folder: Path) -> str:
    return path if path.startswith((SEEDS, PREFIX)) or is_hub_data(path, folder) else absolute(path, folder)


def _code(reference: str, folder: Path) -> str:
    return reference if needs_no_file(reference) else absolute(reference, folder)


def _if_own(part: str, folder: Path) -> str:
    return _code(part, folder) if is_reference(part) else part


def _if_beside(path: str, folder: Path) -> str:
    return absolute(path, folder) if (folder / path).is_file() else path


def _program(command: str, folder: Path) -> str:
    """A bare name is looked for on the PATH."""
    return absolute(command, folder) if "/" in command else command


_AGENT_KEYS = {
    "function": _code,
    "environment": _unless(*SUITES, resolve=_code),
    "tools.*": _unless(PYTHON_TOOL, resolve=_code),
    "script": absolute,
    "mcp.#.args.SCRIPT": _if_beside,
    "workspace.service": _code,
}
# `*` is any key or index, `#` any index, and SCRIPT any item that names a script.
# A job takes the files under the first two tables with it.
CODE_KEYS: dict[str, Callable[[str, Path], str]] = {
    "rewards.*.function": _code,
    "rewards.*.factory": _code,
    "algorithm.methods.#": _code,
    **{f"algorithm.{part}": _if_own for part in ("advantage", "loss", "replay")},
    **{f"{agent}.{key}": how for agent in ("agent", "agent.#") for key, how in _AGENT_KEYS.items()},
}
DATA_SETS = ("eval.sets.*.path", "data.train", "data.mix.*.path", "algorithm.text_mix.path")
DATA_KEYS: dict[str, Callable[[str, Path], str]] = {
    "data.chat_template": _unless("auto"),
    "rewards.*.json_schema": absolute,
    **{pattern + item: _data for pattern in DATA_SETS for item in ("", ".#")},
}
PATH_KEYS: dict[str, Callable[[str, Path], str]] = {
    **CODE_KEYS,
    **DATA_KEYS,
    **{f"{agent}.{key}": _program for agent in ("agent", "agent.#") for key in ("python", "mcp.#.command")},
    "model.path": folder_or_hub_name,
    "reference.path": folder_or_hub_name,
    "critic.path": folder_or_hub_name,
    "experience.embedder": folder_or_hub_name,
    "teacher.path": folder_or_hub_name,
    "rewards.*.model": folder_or_hub_name,
    "train.resume": _unless("auto", "never", resolve=_path_or_url),
    "output_dir": _path_or_url,
}
SHORTHANDS = {
    "model": "path",
    "reference": "path",
    "critic": "path",
    "teacher": "path",
    "experience": "name",
    "data": "train",
    "data.mix.*": "path",
    "eval.sets.*": "path",
    "algorithm": "name",
    "algorithm.text_mix": "path",
}


def expand_shorthand(dotted_key: str, value: Any) -> Any:
    """`model: gpt2` is `model: {path: gpt2}`. Written out, it merges with the rest of its section."""
    named = dotted_key.rpartition(".")[0] + ".*"
    pattern = named if named in SHORTHANDS else dotted_key
    if pattern not in SHORTHANDS:
        return value
    are_files = isinstance(value, list) and f"{pattern}.{SHORTHANDS[pattern]}" in DATA_SETS
    return {SHORTHANDS[pattern]: value} if isinstance(value, str) or are_files else value


def resolve_paths(values: dict[str, Any], folder: Path, keep: tuple[str, ...] = ()) -> None:
    """Writes out shorthands and makes paths absolute, in place. The paths under `keep` stay as they are."""
    for pattern in SHORTHANDS:
        for parent, key in values_at(values, pattern.split(".")):
            parent[key] = expand_shorthand(pattern, parent[key])
    for pattern, resolve in PATH_KEYS.items():
        for parent, key in strings_at(values, pattern.split(".")) if pattern not in keep else ():
            with suppress(UnsetVariable):  # an override may replace it; otherwise the loader refuses it
                path = resolve(substituted(parent[key], pattern), folder)
                # A URL may hold a password, so its variables are filled in with the other secrets.
                parent[key] = parent[key] if is_url(path) and variables_in(parent[key]) else path


def strings_at(node: Any, pattern: list[str]) -> list[tuple[Any, Any]]:
    """The container and key of every non-empty string that the pattern reaches, unless it is `Given`."""
    return [(parent, key) for parent, key in values_at(node, pattern) if type(parent[key]) is str]


def values_at(node: Any, pattern: list[str]) -> list[tuple[Any, Any]]:
    """The same for every value that is not empty."""
    if not isinstance(node, dict | list):
        return []
    keys = list(node) if isinstance(node, dict) else range(len(node))
    matching = [key for key in keys if pattern[0] in ("*", "#" if isinstance(node, list) else key)]
    if pattern == ["SCRIPT"]:
        matching = [key for key in keys if re.fullmatch(r"[^-:][^:]*\.(py|m?js)", str(node[key]))]
    if len(pattern) == 1:
        return [(node, key) for key in matching if node[key]]
    return [found for key in matching for found in values_at(node[key], pattern[1:])]
