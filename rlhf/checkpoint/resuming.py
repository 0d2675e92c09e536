"""Decides where a run starts, and refuses a start that would lose work or mix two runs."""

from pathlib import Path
from typing import Any

from rlhf.checkpoint.checkpoints import Checkpoint, complete_checkpoints, read_checkpoint
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.checkpoint.setting_changes import changes
from rlhf.errors import InputError
from rlhf.planning.plan import Plan
from rlhf.recipe.loading import validate_saved
from rlhf.storage import as_path


def find_start(plan: Plan, folder: RunFolder, data_fingerprint: str) -> Checkpoint | None:
    """The checkpoint to go on from, or None to start afresh."""
    earlier, saved = folder.earlier_recipe(), complete_checkpoints(folder.checkpoints)
    has_trained = bool(saved) or any(line["step"] > 0 for line in folder.log.read_metrics())
    recipe, resume = plan.recipe, plan.recipe.train.resume
    if resume == "never" and has_trained:
        raise InputError(
            f"{folder.path} holds a run, and train.resume is 'never'. Choose another output_dir."
        )
    if not saved and folder.final.exists():
        raise InputError(
            f"{folder.path} holds a finished run without checkpoints. Choose another output_dir."
        )
    if earlier is not None and has_trained and not saved:
        _refuse_changes(earlier, plan, folder.path)
    path = saved[-1] if saved else None
    if resume not in ("auto", "never"):
        # A run that began at that checkpoint, which lies elsewhere, goes on from its own newest.
        began_at = (earlier or {}).get("train", {}).get("resume")
        began_there = began_at == recipe.saved_form()["train"]["resume"]
        if path is None:
            path = as_path(resume)
        elif resume != str(path) and not began_there:
            raise InputError(
                f"{folder.path} has reached {path.name}, and resuming from {resume} would overwrite that. "
                "Choose another output_dir, or set train.resume=auto."
            )
    if path is None:
        return None
    checkpoint = read_checkpoint(path)
    _refuse_changes(checkpoint.recipe, plan, path)
    if checkpoint.data_fingerprint != data_fingerprint:
        raise InputError(
            f"The training data has changed since {path}. Restore it, or choose another output_dir."
        )
    if checkpoint.progress.step > recipe.train.steps:
        raise InputError(
            f"{path} is past train.steps={recipe.train.steps}. Raise it, or choose another output_dir."
        )
    return checkpoint


def check_starting_points(checkpoint: Checkpoint, starting_points: dict[str, str]) -> None:
    """Refuses to resume if a role's starting weights differ from those that the checkpoint was made on."""
    for role, fingerprint in starting_points.items():
        if checkpoint.starting_points.get(role) != fingerprint:
            raise InputError(
                f"The weights that the {role} starts from have changed since {checkpoint.path} was saved. "
                "Restore them, or choose another output_dir."
            )


def _refuse_changes(earlier: dict[str, Any], plan: Plan, where: Path) -> None:
    if found := changes(validate_saved(earlier, where), plan.recipe, plan.defaults):
        heading = f"{where} was trained with other settings. Restore them, or choose another output_dir."
        raise InputError("\n  ".join([heading, *map(str, found)]))
