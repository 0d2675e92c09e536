"""The methods' state on disk. A checkpoint has all of it, and a saved model what guides the policy.

methods.json              by name, the `state` of the methods that only train
method.NAME.ENDING        their `files`
guide.NAME.state.json     the same two, of a method that is part of the model
guide.NAME.ENDING
"""

import json
import shutil
from pathlib import Path

from rlhf.algorithms.methods.base import Method
from rlhf.errors import reporting_damage

_STATES, _STATE = "methods.json", "state.json"


def save_methods(methods: list[Method], folder: Path) -> None:
    """Writes the state and the files of each."""
    if states := {each.name: each.state for each in methods if each.state and not each.is_part_of_model}:
        (folder / _STATES).write_text(json.dumps(states))
    for method in methods:
        own = {_STATE: json.dumps(method.state).encode()} if method.is_part_of_model else {}
        for ending, data in (own | method.files()).items():
            (folder / f"{_prefix(method)}{ending}").write_bytes(data)


def load_methods(methods: list[Method], folder: Path) -> None:
    """Restores those that the folder holds. A checkpoint that has lost a file has failed its own check."""
    for method in methods:
        with reporting_damage(method.name, folder):
            prefix = _prefix(method)
            files = {e.name.removeprefix(prefix): e.read_bytes() for e in sorted(folder.glob(f"{prefix}*"))}
            if method.is_part_of_model:
                state = json.loads(files.pop(_STATE, b"null"))
            else:
                file = folder / _STATES
                state = json.loads(file.read_text()).get(method.name) if file.exists() else None
            if state is not None or files:
                method.state = method.state if state is None else state
                method.restore(files)


def unused_guides(methods: list[Method], folder: Path) -> list[str]:
    """The methods that were saved with a model, and are not among these."""
    saved = {file.name.split(".")[1] for file in folder.glob(f"guide.*.{_STATE}")}
    return sorted(saved - {each.name for each in methods})


def copy_guides(source: Path, destination: Path) -> None:
    """Copies the guiding methods' files from a checkpoint or a saved model to a model made from it."""
    for file in source.glob("guide.*"):
        shutil.copyfile(file, destination / file.name)


def _prefix(method: Method) -> str:
    return f"{'guide' if method.is_part_of_model else 'method'}.{method.name}."
