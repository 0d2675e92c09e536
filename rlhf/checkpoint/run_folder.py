"""A run's `output_dir`, and how checkpoints and `final/` get there whole."""

import heapq
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from rlhf import storage
from rlhf.checkpoint import checkpoints, final_folder
from rlhf.checkpoint.checkpoints import Checkpoint, Progress
from rlhf.checkpoint.code_changes import code_fingerprints
from rlhf.checkpoint.lock import RunLock
from rlhf.errors import InputError, suggest
from rlhf.masking import masked_values
from rlhf.recipe.schema import Recipe
from rlhf.recipe.stored import FORK_FILE, RECIPE_FILE, read_stored, stored_text
from rlhf.recipe.train import TrainSettings
from rlhf.tracking.files import RunLog
from rlhf.tracking.metrics import Metrics
from rlhf.tracking.wandb_sink import part_from_original

_OUTPUTS = (RECIPE_FILE, "metrics.jsonl", "episodes", "evaluations", "checkpoints", "final")


class RunFolder:
    """A run's `output_dir`: its recipe, logs, checkpoints and `final/`."""

    def __init__(self, recipe: Recipe, data_fingerprint: str) -> None:
        self.path = recipe.output_path
        if storage.in_ray_job_folder(self.path):
            raise InputError(
                f"output_dir: {self.path} is in the job's temporary folder. {storage.LASTING_OUTPUT}"
            )
        self.lock = RunLock(self.path)
        self.log = RunLog(self.path)
        self.checkpoints, self.final = self.path / "checkpoints", self.path / "final"
        self._recipe, self._data_fingerprint = recipe, data_fingerprint
        self._saved_recipe = recipe.saved_form()  # before users' code can change its options
        self.code = code_fingerprints(recipe)

    def earlier_recipe(self) -> dict[str, Any] | None:
        """The recipe of the run that this folder holds. Refuses a folder whose files are not a run's."""
        if (stored := read_stored(self.path)) is not None:
            return stored
        if foreign := [name for name in _OUTPUTS if (self.path / name).exists()]:
            raise InputError(
                f"{self.path / foreign[0]} is not from a run and would be replaced. "
                "Choose another output_dir."
            )
        return None

    def begin(self, progress: Progress, starting_points: dict[str, str]) -> None:
        """Stores the recipe, and rewinds the logs to where the run starts."""
        self.lock.confirm()
        self._starting_points = starting_points
        if origin := (read_stored(self.path) or {}).get("output_dir"):
            part_from_original(self.path, Path(origin))
        storage.write_whole(self.path / RECIPE_FILE, stored_text(self._saved_recipe))
        last_logged = progress.step - (progress.unlogged is not None)
        self.log.rewind(last_logged, last_trained=progress.step)

    def record_fork(self, record: dict[str, Any]) -> None:
        """Notes where the run has come from."""
        storage.write_whole(self.path / FORK_FILE, json.dumps(masked_values(record), indent=2))

    def checkpoint_path(self, step: int) -> Path:
        """The folder of that step's checkpoint."""
        return self.checkpoints / f"step-{step:06d}"

    def has_checkpoint(self, step: int) -> bool:
        """Whether that step has a complete checkpoint."""
        return self.checkpoint_path(step) in checkpoints.complete_checkpoints(self.checkpoints)

    def newest_checkpoint(self) -> Path | None:
        """The last complete checkpoint, or None."""
        return next(reversed(checkpoints.complete_checkpoints(self.checkpoints)), None)

    @contextmanager
    def new_checkpoint(self, progress: Progress) -> Iterator[Path]:
        """Gives a folder to write the roles' state into. It counts once the body has ended."""
        self.lock.confirm()
        path = self.checkpoint_path(progress.step)
        origin = self._saved_recipe, self._data_fingerprint, self._starting_points, self.code
        with checkpoints.writing(Checkpoint(path, progress, *origin)):
            yield path
        saved = list(map(checkpoints.step_of, checkpoints.complete_checkpoints(self.checkpoints)))
        checkpoints.prune(self.checkpoints, steps_to_keep(saved, self.log.read_metrics(), self._recipe.train))

    @cached_property
    def is_finished(self) -> bool:
        """Whether `final/` held the last step when this was first read."""
        return final_folder.holds_step(self.final, self._recipe.train.steps)

    def new_final(self, step: int, warn: Callable[[str], None]) -> AbstractContextManager[Path]:
        """Gives a folder to write the model into, which then replaces `final/`."""
        self.lock.confirm()
        return final_folder.new_final(self.final, step, warn)


def steps_to_keep(saved: list[int], logged: Iterable[Metrics], settings: TrainSettings) -> set[int]:
    """The newest and the best of the saved steps, which are given oldest first."""
    best = best_steps(saved, logged, settings.best_by, settings.keep_best)
    return {*saved[-(settings.keep_checkpoints or 0) :], *(step for each in best.values() for step in each)}


def best_steps(
    saved: list[int], logged: Iterable[Metrics], asked: str | None, count: int
) -> dict[tuple[str, ...], list[int]]:
    """The best of the saved steps, by the metrics that they are compared on. Of equals, the newest wins."""
    known: set[str] = set()
    lines = []
    last_step = 0.0
    for line in logged:
        known |= line.keys()
        last_step = line["step"]
        if last_step in saved:
            lines.append(line)
    if asked and asked not in known and last_step:
        raise InputError(f"train.best_by: no metric '{asked}' has been logged. {suggest(asked, known)}")
    otherwise = () if _usual_measures(known) else ("reward/mean",)
    by_measure = defaultdict[tuple[str, ...], list[tuple[float, int]]](list)
    for line in lines:
        names = (asked,) if asked else _usual_measures(line) or otherwise
        if names and all(line.get(name) is not None for name in names):
            merit = fmean(-line[name] if name.endswith(("loss", "kl")) else line[name] for name in names)
            by_measure[names].append((merit, int(line["step"])))
    # A resume may change the evaluation sets. Steps that were measured differently are not compared.
    return {names: [step for _, step in heapq.nlargest(count, each)] for names, each in by_measure.items()}


def _usual_measures(names: Iterable[str]) -> tuple[str, ...]:
    """The evaluation sets' rewards, or else their losses or what a teacher makes of them."""
    held_out = sorted(name for name in names if name.startswith("eval/"))
    rewards = [name for name in held_out if name.split("/")[2:] == ["reward"]]
    return tuple(rewards or [name for name in held_out if name.endswith(("/loss", "/teacher_logprob"))])
