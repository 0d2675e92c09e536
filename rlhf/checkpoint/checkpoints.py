"""Checkpoints on disk: safetensors and JSON, with no pickle. docs/recovery.md describes the format."""

import copy
import dataclasses
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.errors import InputError, describe
from rlhf.recipe.loading import validate_saved
from rlhf.recipe.schema import Recipe
from rlhf.recipe.stored import follow_move
from rlhf.tracking.metrics import Metrics

FORMAT_VERSION = 2  # a checkpoint without the files of ranks is still one of version 1
_MANIFEST, _STATE = "manifest.json", "state.json"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Position:
    """Where a run stands in its data."""

    rows_used: int = 0
    in_flight: list[int] = dataclasses.field(default_factory=list)  # of those, the ones not yet learnt from


@dataclass(frozen=True)
class Progress:
    """All that the controller carries from step to step. Random streams derive from the seed and the step."""

    step: int = 0
    position: Position = dataclasses.field(default_factory=Position)
    stage_state: dict[str, float] = dataclasses.field(default_factory=dict)
    unlogged: Metrics | None = None  # of this step, until its evaluation is done and its line is written


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and the controller's state that is saved in it."""

    path: Path
    progress: Progress
    recipe: dict[str, Any]
    data_fingerprint: str
    starting_points: dict[str, str]  # a fingerprint of each role's weights before the first step
    code: dict[str, str] = dataclasses.field(default_factory=dict)  # see `code_fingerprints`

    def recipe_here(self) -> Recipe:
        """The stored recipe, with its paths adjusted if the project has moved."""
        values = copy.deepcopy(self.recipe)
        follow_move(values, self.path.parent.parent)
        return validate_saved(values, self.path)


def complete_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in a folder, oldest first. One without its manifest never finished saving."""
    found = [path.parent for path in folder.glob(f"step-*/{_MANIFEST}")]
    numbered = [path for path in found if re.fullmatch(r"step-\d+", path.name)]
    return sorted(numbered, key=step_of)


def step_of(checkpoint: Path) -> int:
    """The step in the name of a checkpoint's folder."""
    return int(checkpoint.name.removeprefix("step-"))


@contextmanager
def writing(checkpoint: Checkpoint) -> Iterator[None]:
    """The body writes the roles' files into `checkpoint.path`. The manifest follows, and makes it count."""
    folder = checkpoint.path
    _remove(folder)
    with storage.removed_if_unwritable(folder):
        storage.make_folder(folder)
        yield
        _finish(checkpoint)


def _finish(checkpoint: Checkpoint) -> None:
    folder = checkpoint.path
    state = {
        "progress": dataclasses.asdict(checkpoint.progress),
        "recipe": checkpoint.recipe,
        "data_fingerprint": checkpoint.data_fingerprint,
        "starting_points": checkpoint.starting_points,
        "code": checkpoint.code,
    }
    (folder / _STATE).write_text(json.dumps(state, indent=2))
    files = sorted(each for each in folder.iterdir() if each.is_file())
    sizes = {file.name: file.stat().st_size for file in files}
    whole = [each for each in files if ".rank-" not in each.name]  # a rank's file has checksums of its own
    version = 1 if whole == files else FORMAT_VERSION
    manifest = {"format_version": version, "files": sizes, "checksums": storage.checksums(whole)}
    storage.flush_to_disk(folder)
    storage.write_whole(folder / _MANIFEST, json.dumps(manifest, indent=2))


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is a checkpoint, complete or not."""
    return (folder / _STATE).is_file() or ((folder / _MANIFEST).is_file() and folder.name.startswith("step-"))


def read_checkpoint(folder: Path, verify: bool = True) -> Checkpoint:
    """Opens a checkpoint. `verify` compares the checksums, but for ranks' files, which loading checks."""
    if not (folder / _MANIFEST).is_file():
        raise InputError(
            f"{folder} is not a complete checkpoint. Name a folder such as checkpoints/step-000010."
        )
    try:
        return _read(folder, verify)
    except _DAMAGE as error:
        raise InputError(
            f"The checkpoint {folder} is damaged ({describe(error)}). {_way_back(folder)}"
        ) from None


def _read(folder: Path, verify: bool) -> Checkpoint:
    manifest = json.loads((folder / _MANIFEST).read_text())
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer rlhf. Upgrade to resume it.")
    for name, size in manifest["files"].items():
        if (folder / name).stat().st_size != size:
            raise ValueError(f"{name} should have {size} bytes")
    if verify:
        storage.verify(folder, manifest.get("checksums", {}))  # early releases wrote none
    state = json.loads((folder / _STATE).read_text())
    fingerprints = state["data_fingerprint"], state["starting_points"], state.get("code", {})
    progress = state["progress"] | {"position": Position(**state["progress"]["position"])}
    return Checkpoint(folder, Progress(**progress), state["recipe"], *fingerprints)


def _way_back(damaged: Path) -> str:
    for other in reversed(complete_checkpoints(damaged.parent)):
        with suppress(InputError, *_DAMAGE):
            if other != damaged and _read(other, verify=True):
                return (
                    f"The last good one is {other}. Name it, or move the later ones away to resume from it."
                )
    return "No other checkpoint there is good. Restore it, or choose another output_dir."


def prune(folder: Path, kept: set[int]) -> None:
    """Removes the steps that are not `kept`, unfinished saves too, unless a user has added files to one."""
    for path in folder.glob("step-*"):
        if re.fullmatch(r"step-\d+", path.name) and step_of(path) not in kept and not _has_additions(path):
            _remove(path)


def _has_additions(folder: Path) -> bool:
    with suppress(*_DAMAGE):
        ours = {_MANIFEST, *json.loads((folder / _MANIFEST).read_text())["files"]}
        return any(each.name not in ours and not each.name.startswith(".") for each in folder.iterdir())
    return False


def _remove(folder: Path) -> None:
    if folder.exists():
        (folder / _MANIFEST).unlink(missing_ok=True)  # first, so that half a checkpoint never counts
        storage.remove_folder(folder)
