"""A run's `output_dir`: who may write to it, and how checkpoints and `final/` get there whole."""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf.errors import InputError
from rlhf.models.source import RECORD_FILE
from rlhf.recipe.schema import Recipe
from rlhf.recipe.yaml_text import dump_yaml, parse_yaml
from rlhf.tracking.files import RunLog
from rlhf.training import checkpoints
from rlhf.training.checkpoints import Checkpoint, Progress

_HEADER = "# The resolved recipe of this run, written by rlhf.\n"
_OUTPUTS = ("recipe.yaml", "metrics.jsonl", "episodes", "checkpoints", "final")


class RunFolder:
    def __init__(self, recipe: Recipe, data_fingerprint: str) -> None:
        self.path = recipe.output_path
        self.log = RunLog(self.path)
        self.checkpoints, self.final = self.path / "checkpoints", self.path / "final"
        self._recipe, self._data_fingerprint = recipe, data_fingerprint

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """The system releases the claim when the process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(
                f"output_dir: cannot write to {self.path} ({error.strerror}). Choose another."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another run is writing to {self.path}. Choose another output_dir."
                ) from None
            yield

    def earlier_recipe(self) -> dict[str, Any] | None:
        """The recipe of the run that this folder holds. Refuses a folder whose files are not a run's."""
        file = self.path / "recipe.yaml"
        if file.is_file() and (text := file.read_text(errors="replace")).startswith(_HEADER):
            return parse_yaml(text, str(file))
        if foreign := [name for name in _OUTPUTS if (self.path / name).exists()]:
            raise InputError(
                f"{self.path / foreign[0]} is not from a run and would be replaced. "
                "Choose another output_dir."
            )
        return None

    def begin(self, progress: Progress, starting_points: dict[str, str]) -> None:
        self._starting_points = starting_points
        partial = self.path / "recipe.partial"
        partial.write_text(_HEADER + dump_yaml(self._recipe.model_dump(mode="json")))
        partial.replace(self.path / "recipe.yaml")
        self.log.rewind(
            last_logged=progress.step - (progress.unlogged is not None), last_trained=progress.step
        )

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def has_checkpoint(self, step: int) -> bool:
        return self.checkpoint_path(step) in checkpoints.complete_checkpoints(self.checkpoints)

    @contextmanager
    def new_checkpoint(self, progress: Progress) -> Iterator[Path]:
        path = self.checkpoint_path(progress.step)
        recipe = self._recipe.model_dump(mode="json")
        with checkpoints.writing(
            Checkpoint(path, progress, recipe, self._data_fingerprint, self._starting_points)
        ):
            yield path
        checkpoints.prune(self.checkpoints, self._recipe.train.keep_checkpoints)

    def final_step(self) -> int | None:
        record = self.final / RECORD_FILE
        return json.loads(record.read_text())["step"] if record.is_file() else None

    @contextmanager
    def new_final(self, step: int) -> Iterator[Path]:
        """An earlier `final/` stays until the new one is whole."""
        partial, replaced = self.path / "final.partial", self.path / "final.replaced"
        for leftover in (partial, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        yield partial
        record = json.loads((partial / RECORD_FILE).read_text())
        (partial / RECORD_FILE).write_text(json.dumps(record | {"step": step}, indent=2))
        checkpoints.flush_to_disk(partial)
        if self.final.exists():
            self.final.rename(replaced)
        partial.rename(self.final)
        shutil.rmtree(replaced, ignore_errors=True)
