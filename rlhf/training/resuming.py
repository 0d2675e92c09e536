"""Decides where a run starts, and refuses a start that would lose work or mix two runs."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rlhf.errors import InputError
from rlhf.recipe.schema import Recipe
from rlhf.storage import as_path, in_ray_job_folder
from rlhf.training.checkpoints import Checkpoint, complete_checkpoints, read_checkpoint
from rlhf.training.run_folder import RunFolder

# These do not change what is learnt. The data is compared by its contents, so it may move.
MAY_CHANGE = (
    "output_dir",
    "data.train",
    "data.mix.*.path",
    "algorithm.text_mix.path",
    "model.fast_paths",
    "agent.*.max_running",
    "agent.*timeout_seconds",
    "*.sandbox.url",
    "eval.*",
    "tracking.*",
    "guards.*",
    "recovery.*",
    "cluster*",
    "rewards.*.timeout_seconds",
    "rewards.*.workers",
    "rewards.*.url",
    "rewards.*.api_key_env",
    "rewards.*.placement",
    "reference.placement",
    "algorithm.sampling_rounds",
    "rollout.engine",
    "rollout.vllm*",
    "rollout.one_copy",
    "rollout.cache_tokens",
    "rollout.max_running",
    "train.steps",
    "train.resume",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.keep_checkpoints",
    "train.keep_best",
    "train.best_by",
    "train.microbatch_tokens",
    "train.activation_checkpointing",
    "train.timeout_seconds",
)


def find_start(recipe: Recipe, folder: RunFolder, data_fingerprint: str) -> Checkpoint | None:
    """The checkpoint to go on from, or None to start afresh."""
    earlier, saved = folder.earlier_recipe(), complete_checkpoints(folder.checkpoints)
    has_trained = bool(saved) or any(line["step"] > 0 for line in folder.log.read_metrics())
    resume = recipe.train.resume
    if resume == "never" and has_trained:
        raise InputError(
            f"{folder.path} holds a run, and train.resume is 'never'. Choose another output_dir."
        )
    if not saved and folder.final.exists():
        raise InputError(
            f"{folder.path} holds a finished run without checkpoints. Choose another output_dir."
        )
    if earlier is not None and has_trained and not saved:
        _refuse_changes(earlier, recipe, folder.path)
    path = saved[-1] if saved else None
    if resume not in ("auto", "never"):
        # A run that began at that checkpoint, which lies elsewhere, goes on from its own newest.
        began_there = earlier is not None and earlier.get("train", {}).get("resume") == resume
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
    _refuse_changes(checkpoint.recipe, recipe, path)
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
    for role, fingerprint in starting_points.items():
        if checkpoint.starting_points.get(role) != fingerprint:
            raise InputError(
                f"The weights that the {role} starts from have changed since {checkpoint.path} was saved. "
                "Restore them, or choose another output_dir."
            )


def _refuse_changes(earlier: dict[str, Any], recipe: Recipe, where: Path) -> None:
    # Validating again fills in the keys that were added to the schema since then.
    before = _flatten(Recipe.model_validate(earlier).model_dump(mode="json"))
    after = _flatten(recipe.model_dump(mode="json"))
    changes = [
        f"  {key}: {before.get(key)} -> {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key)
        and not any(fnmatchcase(key, free) for free in MAY_CHANGE)
        and not _has_moved(before.get(key), after.get(key))
    ]
    if changes:
        heading = f"{where} was trained with other settings. Restore them, or choose another output_dir."
        raise InputError("\n".join([heading, *changes]))


def _has_moved(before: Any, after: Any) -> bool:
    """True for a path (or FILE.py:FUNCTION) that is gone or an earlier job's, and now in another folder."""
    if not (isinstance(before, str) and isinstance(after, str) and before.startswith("/")):
        return False
    is_gone = in_ray_job_folder(before) or not Path(re.sub(r"(?<=\.py):\w+$", "", before)).exists()
    return is_gone and Path(before).name == Path(after).name


def _flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(value, list) and any(isinstance(item, dict) or str(item).startswith("/") for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix.removesuffix("."): value}
    return {
        key: leaf for name, item in value.items() for key, leaf in _flatten(item, f"{prefix}{name}.").items()
    }
