"""Decides where a run starts, and refuses a start that would lose work or mix two runs."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlhf.checkpoint.checkpoints import (
    Checkpoint,
    Progress,
    complete_checkpoints,
    is_checkpoint,
    read_checkpoint,
)
from rlhf.checkpoint.forking import Fork
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.checkpoint.setting_changes import changes
from rlhf.errors import InputError
from rlhf.planning.plan import Plan
from rlhf.recipe.loading import validate_saved
from rlhf.storage import as_path


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run goes on from."""

    checkpoint: Checkpoint
    fork: Fork | None = None  # if that is another run's
    edited: list[str] = field(default_factory=list)  # the user's code that has changed since

    @property
    def changed_keys(self) -> set[str]:
        if self.fork is None:
            return set()
        edited = {"rewards.code"} if self.edited else set()  # any of the code may be a reward's
        return edited | {each.key for each in self.fork.changes if each.affects_learning}

    @property
    def progress(self) -> Progress:
        """Where the run goes on. A fork's new KL settings replace the coefficient that was adapted."""
        if self.fork and self.fork.has_changed("algorithm.kl_"):
            return replace(self.checkpoint.progress, stage_state={})
        return self.checkpoint.progress

    def check(self, starting_points: dict[str, str]) -> None:
        """Runs `check_starting_points`, except on roles that a fork has added or given another model."""
        fork, earlier = self.fork, self.checkpoint.starting_points
        if fork is not None:
            keys = {
                role: ("rewards.",) if role.startswith("reward ") else (f"{role}.path", f"{role}.revision")
                for role in earlier
            }
            kept = [role for role in earlier.keys() & starting_points if not fork.has_changed(*keys[role])]
            starting_points = {role: starting_points[role] for role in kept}
        check_starting_points(self.checkpoint, starting_points)


def find_start(plan: Plan, folder: RunFolder) -> Start | None:
    """Where the run goes on, or None to start afresh."""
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
    fork = None if saved else Fork.of(checkpoint, plan)
    if fork is None:
        _refuse_changes(checkpoint.recipe, plan, path)
    if fork is None and not plan.has_data_of(checkpoint.data_fingerprint):
        raise InputError(f"The training data has changed since {path}. Restore it, {_ways_out(path)}")
    if checkpoint.progress.step > recipe.train.steps:
        raise InputError(
            f"{path} is past train.steps={recipe.train.steps}. Raise it, or choose another output_dir."
        )
    if (
        fork
        and checkpoint.progress.step == recipe.train.steps
        and any(e.affects_learning for e in fork.changes)
    ):
        raise InputError(f"{path} is at the last step, so this fork would learn nothing. Raise train.steps.")
    edited = [name for name, now in folder.code.items() if checkpoint.code.get(name, now) != now]
    return Start(checkpoint, fork, edited)


def _ways_out(where: Path) -> str:
    forking = f" With train.resume={where} too, the run is forked." if is_checkpoint(where) else ""
    return f"or choose another output_dir.{forking}"


def check_starting_points(checkpoint: Checkpoint, starting_points: dict[str, str]) -> None:
    """Refuses to resume if a role's starting weights differ from those that the checkpoint was made on."""
    for role, fingerprint in starting_points.items():
        if checkpoint.starting_points.get(role) != fingerprint:
            raise InputError(
                f"The weights that the {role} starts from have changed since {checkpoint.path} was saved. "
                "Restore them, or choose another output_dir."
            )


def _refuse_changes(earlier: dict[str, Any], plan: Plan, where: Path) -> None:
    different = changes(validate_saved(earlier, where), plan.recipe, plan.defaults)
    if found := [each for each in different if each.affects_learning]:
        heading = f"{where} was trained with other settings. Restore them, {_ways_out(where)}"
        raise InputError("\n  ".join([heading, *map(str, found)]))
