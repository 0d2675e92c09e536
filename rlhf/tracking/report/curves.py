"""Metrics as the page draws them. A long run's steps are averaged in equal stretches."""

import math
from statistics import fmean
from typing import Any

from rlhf.tracking.report.runs import Series

_PARTS = ("rollout", "update", "transfer")
_BARS = 120


def curves(series: dict[str, Series], max_points: int) -> list[dict[str, Any]]:
    """Each metric's curve, with at most `max_points` points."""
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
