"""Which checkpoints to keep: the last few, and the best."""

from collections.abc import Iterable
from statistics import fmean

from rlhf.errors import InputError, suggest
from rlhf.recipe.train import TrainSettings
from rlhf.tracking.metrics import Metrics


def steps_to_keep(saved: list[int], logged: list[Metrics], settings: TrainSettings) -> set[int]:
    """`saved` is oldest first. Of equally good ones, the newest wins."""
    known, asked = {name for line in logged for name in line}, settings.best_by
    if asked and asked not in known and any(line["step"] for line in logged):
        raise InputError(f"train.best_by: no metric '{asked}' has been logged. {suggest(asked, known)}")
    names = [asked] if asked else _usual_measures(known)
    merits = {
        int(line["step"]): fmean(-line[name] if name.endswith("loss") else line[name] for name in names)
        for line in logged
        if line["step"] in saved and all(line.get(name) is not None for name in names)
    }
    best = sorted(merits, key=lambda step: (merits[step], step), reverse=True)[: settings.keep_best]
    return {*saved[-(settings.keep_checkpoints or 0) :], *best}


def _usual_measures(names: Iterable[str]) -> list[str]:
    """The evaluation sets' rewards, or else their losses, or else the training reward."""
    held_out = sorted(name for name in names if name.startswith("eval/"))
    rewards = [name for name in held_out if name.split("/")[2:] == ["reward"]]
    return rewards or [name for name in held_out if name.endswith("/loss")] or ["reward/mean"]
