"""Reads a run's folder, which may be in use or left by a kill."""

import json
import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.errors import InputError, describe
from rlhf.masking import remember
from rlhf.recipe.loading import validate_saved
from rlhf.recipe.secrets import secrets_in, without_secrets
from rlhf.recipe.stored import FORK_FILE, RECIPE_FILE, flattened
from rlhf.recipe.yaml_text import parse_yaml
from rlhf.tracking.files import RunLog, json_lines
from rlhf.tracking.text import printable, shortened

Series = dict[int, float | None]  # by step, in order; None is a value that was not finite


@dataclass(frozen=True)
class ReportedRun:
    """One run's metrics and episode files, as the report reads them."""

    name: str
    facts: list[str]
    series: dict[str, Series]
    log: RunLog
    settings: dict[str, str]  # by dotted key
    instructions: list[dict[str, Any]]  # INSPO's, at the newest checkpoint


def open_runs(locations: list[str]) -> list[ReportedRun]:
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


def _open(location: str, name: str) -> ReportedRun:
    folder = storage.as_path(location)
    try:
        if not (folder / "metrics.jsonl").is_file():
            raise InputError(f"{location} is not a run: it has no metrics.jsonl. {_advice(folder)}")
        series = _read_series(folder / "metrics.jsonl")
        settings = _settings(folder)
        return ReportedRun(
            printable(name),
            _facts(folder, settings, series),
            series,
            RunLog(folder),
            settings,
            _instructions(folder),
        )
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


def _settings(folder: Path) -> dict[str, str]:
    try:
        recipe = parse_yaml((folder / RECIPE_FILE).read_bytes(), RECIPE_FILE)
    except (OSError, InputError):  # the metrics may have been copied alone
        return {}
    if not isinstance(recipe, dict):
        return {}
    remember(secrets_in(recipe))  # early releases did not mask them in episodes
    with suppress(InputError):  # so that a key which one run's release lacked is no difference
        recipe = validate_saved(recipe, folder).saved_form()
    values = flattened(without_secrets(recipe, if_in_doubt=True)).items()
    return {
        printable(k): shortened(v if isinstance(v, str) else json.dumps(v, default=str), 400)
        for k, v in values
    }


def _facts(folder: Path, settings: dict[str, str], series: dict[str, Series]) -> list[str]:
    done = max((max(steps) for steps in series.values()), default=0)
    facts = [f"step {done}"]
    with suppress(KeyError):
        facts = [
            settings["algorithm.name"],
            Path(settings["model.path"]).name,
            f"step {done} of {settings['train.steps']}",
        ]
    with suppress(OSError, ValueError, KeyError, TypeError):
        fork = json.loads((folder / FORK_FILE).read_bytes())
        facts.append(printable(f"forked from {Path(fork['from']).parent.parent.name} at step {fork['step']}"))
    return facts


def _instructions(folder: Path) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError, KeyError, TypeError):  # most runs have none
        newest = max(folder.glob("checkpoints/step-*/guide.inspo.state.json"))
        population = json.loads(newest.read_bytes())["population"]
        numbers = ("id", "weight", "chance")
        return [
            {"text": shortened(e["text"], 2000), **{key: finite(e.get(key)) for key in numbers}}
            for e in population
        ]
    return []


def differences(runs: list[ReportedRun]) -> list[list[str]]:
    """A row for each setting that the runs do not share: its key, and then its value in each."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir")
    differing = [
        key for key in keys if len({run.settings.get(key, "null") for run in runs if run.settings}) > 1
    ]
    return [
        [key, *(run.settings.get(key, "null" if run.settings else "unknown") for run in runs)]
        for key in differing
    ]
