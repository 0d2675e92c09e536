"""Which model a run's folder stands for, for every command that takes one."""

from dataclasses import dataclass
from pathlib import Path

from rlhf.checkpoint.checkpoints import complete_checkpoints, is_checkpoint, read_checkpoint, step_of
from rlhf.checkpoint.run_folder import best_steps
from rlhf.errors import InputError
from rlhf.models.record import read_record
from rlhf.recipe.loading import validate_saved
from rlhf.recipe.stored import RECIPE_FILE, read_stored
from rlhf.tracking.files import RunLog


@dataclass(frozen=True)
class SavedModel:
    """A model's folder, a checkpoint or a hub name, with the step of training that it has reached."""

    path: str
    step: int | None

    @property
    def run(self) -> Path:
        """The folder of the run that has saved it, if it is still there."""
        return Path(self.path).parent.parent if is_checkpoint(Path(self.path)) else Path(self.path).parent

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


def best_checkpoint(run: Path) -> tuple[Path, tuple[str, ...]]:
    """The run's best remaining checkpoint by `train.best_by`, and the metrics that decided it."""
    if (stored := read_stored(run)) is None:
        raise InputError(f"--best chooses among a run's checkpoints, and {run} is no run's folder. Name one.")
    saved = {step_of(each): each for each in complete_checkpoints(run / "checkpoints")}
    ranked = best_steps([*saved], RunLog(run).read_metrics(), validate_saved(stored, run).train.best_by, 1)
    if not ranked:
        raise InputError(f"No checkpoint of {run} has a reward or an evaluation to go by. Name one yourself.")
    measures, (step,) = [*ranked.items()][-1]  # a resume may have changed the evaluation sets
    return saved[step], measures
