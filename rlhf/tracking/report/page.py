"""Puts the runs' data and the files of assets/ into one page."""

import base64
import hashlib
import json
import math
import re
from importlib import resources
from pathlib import Path
from statistics import fmean
from string import Template
from typing import Any

from rlhf import storage
from rlhf.errors import InputError
from rlhf.tracking.metrics import ANY_OFFLINE_OBJECTIVE
from rlhf.tracking.report.episodes import sample_episodes
from rlhf.tracking.report.evaluations import sample_evaluations
from rlhf.tracking.report.runs import ReportedRun, Series, differences, open_runs

_OPENING = b"<!doctype html>\n<!-- rlhf report -->\n"
_SCRIPTS = ("elements", "chart", "curves", "time", "tokens", "episodes", "evaluations", "recipes", "main")
# For the whole page, however long and however many the runs are.
_CURVE_POINTS, _EPISODE_BYTES, _EVALUATION_BYTES = 200_000, 10_000_000, 4_000_000
# What says whether a run learns, and whether it is sound.
_KEY_METRICS = (
    "reward/mean",
    "eval/[^/]+/reward",
    f"{ANY_OFFLINE_OBJECTIVE}/(loss|accuracy)",
    f"eval/[^/]+/{ANY_OFFLINE_OBJECTIVE}/(loss|accuracy)",
    "distill/kl",
    "rollout/response_tokens",
    "policy/entropy",
    "[^/]+/grad_norm",
    "policy/logprob_gap",
    "reward/constant_group_share",
    "rollout/truncated_share",
)
_FIRST_SECTIONS = ("reward", "eval", "rollout", "source", "policy", "critic", "speed", "memory")
_PARTS = ("rollout", "update", "transfer")
_BARS = 120


def write_report(runs: list[str], destination: Path) -> None:
    """Writes the report of these runs. Each is an `output_dir`: a path or a URL."""
    _check_replaceable(destination)
    page = _render(_gather(open_runs(runs)))
    try:
        storage.make_folder(destination.parent)
        storage.write_whole(destination, page)
    except OSError as error:
        raise InputError(f"Cannot write {destination} ({error.strerror}). Choose another file.") from None


def _check_replaceable(destination: Path) -> None:
    if destination.is_file():
        with destination.open("rb") as file:
            if file.read(len(_OPENING)) == _OPENING:
                return
    if destination.exists():
        raise InputError(f"{destination} is not a report and would be replaced. Choose another file.")


def _gather(runs: list[ReportedRun]) -> dict[str, Any]:
    curve_count = sum(len(run.series) for run in runs)
    points = min(max(_CURVE_POINTS // max(curve_count, 1), 20), 1000)
    names = sorted({name for run in runs for name in run.series})
    return {
        "key_metrics": key_metrics(names),
        "sections": in_sections(names),
        "differences": differences(runs),
        "runs": [
            {
                "name": run.name,
                "facts": run.facts,
                "instructions": run.instructions,
                "curves": curves(run.series, points),
                "times": times(run.series),
                "episodes": sample_episodes(run.log.episode_files(), _EPISODE_BYTES // len(runs)),
                "evaluations": sample_evaluations(run.log, _EVALUATION_BYTES // len(runs)),
            }
            for run in runs
        ],
    }


def _render(data: dict[str, Any]) -> str:
    assets = resources.files(__package__) / "assets"
    style = (assets / "style.css").read_text()
    script = "\n".join((assets / f"{name}.js").read_text() for name in _SCRIPTS)
    return Template((assets / "page.html").read_text()).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        # Without "<", no text can end the element or open a comment in it.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def key_metrics(names: list[str]) -> list[str]:
    """The names that the report shows first."""
    return [name for pattern in _KEY_METRICS for name in names if re.fullmatch(pattern, name)]


def in_sections(names: list[str]) -> list[tuple[str, list[str]]]:
    """Groups the metrics by the first part of their names."""
    found: dict[str, list[str]] = {title: [] for title in _FIRST_SECTIONS}
    for name in names:
        found.setdefault(name.partition("/")[0] if "/" in name else "other", []).append(name)
    return [(title, members) for title, members in found.items() if members]


def curves(series: dict[str, Series], max_points: int) -> list[dict[str, Any]]:
    """Each metric's curve, with a long run's steps averaged in at most `max_points` equal stretches."""
    return [{"name": name, **_thinned(values, max_points)} for name, values in series.items()]


def times(series: dict[str, Series]) -> list[dict[str, Any]]:
    """The parts that add up to time/step, and then evaluation, which is no part of it."""
    steps = sorted({*series.get("time/step", ()), *series.get("time/eval", ())})

    def seconds(name: str) -> dict[int, float]:
        values = series.get(f"time/{name}", {})
        return {step: values.get(step) or 0.0 for step in steps}

    parts = {name: seconds(name) for name in _PARTS}
    rest = {
        step: max(0.0, whole - sum(part[step] for part in parts.values()))
        for step, whole in seconds("step").items()
    }
    return [
        {"name": name, "total": sum(values.values()), **_thinned({**values}, _BARS)}
        for name, values in (parts | {"other": rest, "eval": seconds("eval")}).items()
        if steps
    ]


def _thinned(series: Series, max_points: int) -> dict[str, Any]:
    """A stretch stands at its last step, and is a gap if it has no value at all."""
    steps, size = list(series), math.ceil(len(series) / max_points)
    stretches = [steps[start : start + size] for start in range(0, len(steps), size)]
    known = [[value for step in stretch if (value := series[step]) is not None] for stretch in stretches]
    return {
        "stretch": size,
        "steps": [stretch[-1] for stretch in stretches],
        "values": [float(f"{fmean(values):.6g}") if values else None for values in known],
    }
