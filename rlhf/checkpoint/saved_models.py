"""Which model a run's folder stands for, for every command that takes one."""

from dataclasses import dataclass
from pathlib import Path

from rlhf.checkpoint.checkpoints import complete_checkpoints, is_checkpoint, read_checkpoint, step_of
from rlhf.errors import InputError
from rlhf.models.record import read_record
from rlhf.recipe.stored import RECIPE_FILE


@dataclass(frozen=True)
class SavedModel:
    """A model's folder, a checkpoint or a hub name, with the step of training that it has reached."""

    path: str
    step: int | None

    def __str__(self) -> str:
        return self.path if self.step is None else f"{self.path}, step {self.step}"


def saved_model(path: str) -> SavedModel:
    """A run's folder stands for its newest model, which is a checkpoint until the run ends (again)."""
    folder = Path(path)
    if is_checkpoint(folder):
        return SavedModel(path, read_checkpoint(folder, verify=False).progress.step)
    if not (folder / RECIPE_FILE).is_file():
        return SavedModel(path, record.step if (record := read_record(folder)) else None)
    saved = [SavedModel(str(each), step_of(each)) for each in complete_checkpoints(folder / "checkpoints")]
    if (folder / "final").is_dir():
        saved.append(saved_model(str(folder / "final")))
    if not saved:
        raise InputError(f"The run in {path} has saved no model yet. Name another model.")
    return max(reversed(saved), key=lambda each: each.step or 0)
