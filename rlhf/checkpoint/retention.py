"""Which checkpoints to keep: the last few, and the best."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from rlhf.errors import InputError, suggest
from rlhf.recipe.train import TrainSettings
from rlhf.tracking.metrics import Metrics


def steps_to_keep(saved: list[int], logged: Iterable[Metrics], settings: TrainSettings) -> set[int]:
    """`saved` is oldest first. Of equally good ones, the newest wins."""
    known, lines, asked, last = set[str](), [], settings.best_by, 0.0
    for line in logged:
        known |= line.keys()
        lines += [line] if (last := line["step"]) in saved else []
    if asked and asked not in known and last:
        raise InputError(f"train.best_by: no metric '{asked}' has been logged. {suggest(asked, known)}")
    otherwise = () if _usual_measures(known) else ("reward/mean",)
    by_measure = defaultdict[tuple[str, ...], list[tuple[float, int]]](list)
    for line in lines:
        names = (asked,) if asked else _usual_measures(line) or otherwise
        if names and all(line.get(name) is not None for name in names):
            merit = fmean(-line[name] if name.endswith("loss") else line[name] for name in names)
            by_measure[names].append((merit, int(line["step"])))
    # A resume may change the evaluation sets. Steps that were measured differently are not compared.
    best = [step for each in by_measure.values() for _, step in heapq.nlargest(settings.keep_best, each)]
    return {*saved[-(settings.keep_checkpoints or 0) :], *best}


def _usual_measures(names: Iterable[str]) -> tuple[str, ...]:
    """The evaluation sets' rewards, or else their losses."""
    held_out = sorted(name for name in names if name.startswith("eval/"))
    rewards = [name for name in held_out if name.split("/")[2:] == ["reward"]]
    return tuple(rewards or [name for name in held_out if name.endswith("/loss")])
