"""A run's `output_dir`, and how checkpoints and `final/` get there whole."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.errors import InputError
from rlhf.models.source import RECORD_FILE
from rlhf.recipe.schema import Recipe
from rlhf.recipe.yaml_text import dump_yaml, parse_yaml
from rlhf.tracking.files import RunLog
from rlhf.training import checkpoints
from rlhf.training.checkpoints import Checkpoint, Progress
from rlhf.training.claim import Claim
from rlhf.training.retention import steps_to_keep

_HEADER = "# The resolved recipe of this run, written by rlhf.\n"
_OUTPUTS = ("recipe.yaml", "metrics.jsonl", "episodes", "checkpoints", "final")


class RunFolder:
    def __init__(self, recipe: Recipe, data_fingerprint: str) -> None:
        self.path = recipe.output_path
        if storage.in_ray_job_folder(self.path):
            raise InputError(
                f"output_dir: {self.path} is in the job's temporary folder. {storage.LASTING_OUTPUT}"
            )
        self.claim = Claim(self.path)
        self.log = RunLog(self.path)
        self.checkpoints, self.final = self.path / "checkpoints", self.path / "final"
        self._recipe, self._data_fingerprint = recipe, data_fingerprint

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
        self.claim.confirm()
        self._starting_points = starting_points
        storage.write_whole(
            self.path / "recipe.yaml", _HEADER + dump_yaml(self._recipe.model_dump(mode="json"))
        )
        self.log.rewind(
            last_logged=progress.step - (progress.unlogged is not None), last_trained=progress.step
        )

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def has_checkpoint(self, step: int) -> bool:
        return self.checkpoint_path(step) in checkpoints.complete_checkpoints(self.checkpoints)

    def newest_checkpoint(self) -> Path | None:
        return next(reversed(checkpoints.complete_checkpoints(self.checkpoints)), None)

    @contextmanager
    def new_checkpoint(self, progress: Progress) -> Iterator[Path]:
        self.claim.confirm()
        path = self.checkpoint_path(progress.step)
        recipe = self._recipe.model_dump(mode="json")
        with checkpoints.writing(
            Checkpoint(path, progress, recipe, self._data_fingerprint, self._starting_points)
        ):
            yield path
        saved = list(map(checkpoints.step_of, checkpoints.complete_checkpoints(self.checkpoints)))
        checkpoints.prune(self.checkpoints, steps_to_keep(saved, self.log.read_metrics(), self._recipe.train))

    def final_step(self) -> int | None:
        return final_step(self.final)

    @contextmanager
    def new_final(self, step: int) -> Iterator[Path]:
        """It counts once its record has the step. On a disk, an earlier one stays until then."""
        self.claim.confirm()
        renames = not storage.is_url(self.path)
        partial, replaced = (
            self.path / "final.partial" if renames else self.final,
            self.path / "final.replaced",
        )
        (partial / RECORD_FILE).unlink(missing_ok=True)
        for leftover in (partial, replaced):
            storage.remove_folder(leftover)
        storage.make_folder(partial)
        with storage.removed_if_unwritable(partial):
            yield partial
            storage.flush_to_disk(partial)
        record = json.loads((partial / RECORD_FILE).read_text())
        storage.write_whole(partial / RECORD_FILE, json.dumps(record | {"step": step}, indent=2))
        if renames:
            if self.final.exists():
                self.final.rename(replaced)
            partial.rename(self.final)
            storage.remove_folder(replaced)


def final_step(final: Path) -> int | None:
    record = final / RECORD_FILE
    return json.loads(record.read_text()).get("step") if record.is_file() else None
