"""Writes a trained model out for use elsewhere: as it was trained, or merged into its base."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from rlhf.checkpoint.checkpoints import Checkpoint, is_checkpoint, read_checkpoint
from rlhf.checkpoint.method_files import copy_guides
from rlhf.checkpoint.model_card import write_card
from rlhf.checkpoint.resuming import check_starting_points
from rlhf.checkpoint.saved_models import SavedModel, saved_model
from rlhf.commands.averaging import Averaging
from rlhf.errors import InputError
from rlhf.learning.state_files import state_reader
from rlhf.models.backbone import Backbone
from rlhf.models.record import read_record
from rlhf.models.role import Role, RoleSpec
from rlhf.models.saving import with_system_errors
from rlhf.models.source import find_source
from rlhf.planning.role_table import main_role
from rlhf.recipe.models import ModelSettings

Dtype = Literal["float32", "bfloat16"]


def export(
    source: Path,
    destination: Path,
    merge: bool,
    dtype: Dtype,
    trust_remote_code: bool,
    average: float | None = None,
    adaptive: bool = False,
) -> SavedModel:
    """Writes a run's model to `destination`, whole or not at all, and returns which model that was.

    `average` is the share of the starting weights to mix in.
    """
    if (adaptive and average is None) or (average is not None and not 0 < average < 1):
        raise InputError("Give --average the share of the starting weights, between 0 and 1, as in 0.2.")
    check_new_folder(destination)
    saved = saved_model(os.path.abspath(source))  # noqa: PTH100
    source = Path(saved.path)
    if not is_checkpoint(source):
        find_source(str(source), None).verify()
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=destination.parent)
    except OSError as error:
        raise InputError(
            f"Cannot write to {destination.parent}: {error.strerror}. Choose another folder."
        ) from None
    with scratch as folder, with_system_errors(destination):
        averaging = None if average is None else Averaging.of(source, average, adaptive)
        if is_checkpoint(source):
            source = _from_checkpoint(source, Path(folder) / "trained", trust_remote_code)
        elif averaging is not None:
            _starting_role(averaging.checkpoint, trust_remote_code)  # only for its check
        result = Path(folder) / "result"
        if merge or averaging or find_source(str(source), None).adapter is None:
            _write_whole(source, result, dtype, trust_remote_code, averaging)
        elif dtype != "float32":
            raise InputError("An adapter stays in float32. Add --merge, or leave out --dtype.")
        else:
            _copy_adapter(source, result, destination)
        copy_guides(Path(saved.path), result)
        if saved.step is not None:
            remark = f"These results are from before it was averaged with {average} of the starting weights."
            write_card(result, saved.run, saved.step, remark if average else "")
        result.replace(destination)
    return saved


def check_new_folder(folder: Path) -> None:
    """Refuses a path that exists, unless it is an empty folder."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Choose a new folder.")


@contextmanager
def loadable(saved: SavedModel, trust_remote_code: bool, beside: bool = False) -> Iterator[str]:
    """Yields a path from which the model loads. A checkpoint is exported to a temporary folder for that.

    With `beside`, that folder lies next to the checkpoint, where other nodes can read it.
    """
    if not is_checkpoint(checkpoint := Path(saved.path)):
        yield saved.path
        return
    with tempfile.TemporaryDirectory(dir=checkpoint.parent if beside else None) as scratch:
        export(checkpoint, Path(scratch, "model"), False, "float32", trust_remote_code)
        yield f"{scratch}/model"


def _copy_adapter(source: Path, folder: Path, destination: Path) -> None:
    """`folder` and `destination` may lie inside `source`."""
    unfinished = {folder.parent.resolve(), destination.resolve()}
    shutil.copytree(
        source, folder, ignore=lambda top, names: [n for n in names if Path(top, n).resolve() in unfinished]
    )
    found = find_source(str(source), None)
    if found.adapter and found.adapter.base_model_name_or_path != found.base.path:  # the project has moved
        found.adapter.base_model_name_or_path = found.base.path
        found.adapter.save_pretrained(str(folder))


def _starting_role(checkpoint: Checkpoint, trust_remote_code: bool) -> Role:
    """Loads the trained role as its run began it, and refuses weights that have changed since."""
    recipe = checkpoint.recipe_here()
    recipe.model.trust_remote_code = trust_remote_code
    if recipe.model.lora is None:
        recipe.model.dtype = "float32"  # as the checkpoint's weights are
    spec = main_role(recipe)
    role = Role(Backbone(spec.model, spec.predicts_tokens), spec, recipe.seed)
    check_starting_points(checkpoint, {spec.name: role.start_fingerprint})
    return role


def _from_checkpoint(path: Path, folder: Path, trust_remote_code: bool) -> Path:
    checkpoint = read_checkpoint(path)
    role = _starting_role(checkpoint, trust_remote_code)
    spec = role.spec
    with state_reader(path, spec.name) as read, torch.no_grad():
        for name, weight in role.trainable.items():
            weight.copy_(read(name, 0, weight.numel()).view_as(weight))
    folder.mkdir()
    renderer = role.backbone.description.renderer(checkpoint.recipe_here().data)
    role.save(folder, renderer.saved_template, renderer.template_kwargs)
    return folder


def _write_whole(
    source: Path, folder: Path, dtype: Dtype, trust_remote_code: bool, averaging: Averaging | None
) -> None:
    if (record := find_source(str(source), None).record) is None:
        raise InputError(
            f"{source} was not written by rlhf. Name a run's folder, its final/, or a checkpoint."
        )
    # Merged in fp32, so that the result is rounded once.
    settings = ModelSettings(
        path=str(source), lora=None, dtype="float32", trust_remote_code=trust_remote_code
    )
    spec = RoleSpec("exported", settings, tuple(record.outputs))
    role = Role(Backbone(settings, spec.predicts_tokens), spec, seed=0)
    if averaging is not None:
        averaging.apply(role)
    role.backbone.model.to(getattr(torch, dtype))
    folder.mkdir()
    role.save(folder, record.chat_template, record.template_kwargs)
    if written := read_record(folder):
        replace(written, system_prompt=record.system_prompt).write(folder)
