"""Reads a run's folder, which may be in use or left by a kill."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.errors import InputError, describe
from rlhf.masking import remember
from rlhf.recipe.secrets import secrets_in
from rlhf.recipe.stored import RECIPE_FILE
from rlhf.recipe.yaml_text import parse_yaml
from rlhf.tracking.files import RunLog, json_lines
from rlhf.tracking.text import printable

Series = dict[int, float | None]  # by step, in order; None is a value that was not finite


@dataclass(frozen=True)
class Run:
    """One run's metrics and episode files, as the report reads them."""

    name: str
    facts: list[str]
    series: dict[str, Series]
    episode_files: dict[int, Path]


def open_runs(locations: list[str]) -> list[Run]:
    """Reads each run's folder, and gives each run a name of its own."""
    if not locations:
        raise InputError("A report needs at least one run. Name its output_dir.")
    # Symbolic links are not followed: their names may be the ones that tell runs apart.
    whole = [each.rstrip("/") if storage.is_url(each) else os.path.abspath(each) for each in locations]  # noqa: PTH100
    return [_open(location, name) for location, name in _names(whole).items()]


def finite(value: Any) -> float | None:
    """The value if it is a finite number, and otherwise None."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _names(locations: list[str]) -> dict[str, str]:
    """As much of the end of each path as tells it apart: a/x/run, b/y/run, c -> x/run, y/run, c."""
    depths = dict.fromkeys(locations, 1)
    while True:
        names = {location: "/".join(location.split("/")[-depth:]) for location, depth in depths.items()}
        counts = Counter(names.values())
        if len(counts) == len(names):
            return names
        depths = {location: depth + (counts[names[location]] > 1) for location, depth in depths.items()}


def _open(location: str, name: str) -> Run:
    folder = storage.as_path(location)
    try:
        if not (folder / "metrics.jsonl").is_file():
            raise InputError(f"{location} is not a run: it has no metrics.jsonl. {_advice(folder)}")
        series = _read_series(folder / "metrics.jsonl")
        return Run(printable(name), _facts(folder, series), series, RunLog(folder).episode_files())
    except InputError:
        raise
    except Exception as error:  # each object store has errors of its own
        raise InputError(
            f"Cannot read {location} ({describe(error)}). Check the path and your access."
        ) from None


def _advice(folder: Path) -> str:
    if folder.is_dir() and (inner := sorted(map(str, folder.glob("*/metrics.jsonl")))):
        return f"Did you mean {inner[0].removesuffix('/metrics.jsonl')}?"
    return "Name the output_dir of a run that has started."


def _read_series(file: Path) -> dict[str, Series]:
    found: dict[str, Series] = {}
    for _, values in json_lines(file, "step"):
        step = values.pop("step")
        for name, value in values.items():
            found.setdefault(name, {})[step] = finite(value)
    return {printable(name): dict(sorted(series.items())) for name, series in found.items()}


def _facts(folder: Path, series: dict[str, Series]) -> list[str]:
    done = max((max(steps) for steps in series.values()), default=0)
    try:
        recipe = parse_yaml((folder / RECIPE_FILE).read_bytes(), RECIPE_FILE)
        remember(secrets_in(recipe))  # early releases did not mask them in episodes
        model, planned = Path(recipe["model"]["path"]).name, recipe["train"]["steps"]
        return [printable(str(recipe["algorithm"]["name"])), printable(model), f"step {done} of {planned}"]
    except (OSError, InputError, KeyError, TypeError):  # the metrics may have been copied alone
        return [f"step {done}"]
