"""`rlhf.json`: what rlhf notes beside a model that it saves."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.episode import Output
from rlhf.errors import InputError, describe

RECORD_FILE = "rlhf.json"
FORMAT_VERSION = 1


class DamagedModel(InputError):
    """A saved model's files are no longer what was written."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(
            f"The model in {folder} is damaged ({cause}). Restore it. If it is a run's final/, "
            "name one of the run's checkpoints, or have `rlhf train` write it again from the last one."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


@dataclass(frozen=True)
class Record:
    """The contents of `rlhf.json`: what a saved model was trained for, and on which base."""

    outputs: list[Output]  # what it was trained to give: "logprobs", "score", "values" or "head"
    chat_template: bool
    template_kwargs: dict[str, Any]
    base_fingerprints: dict[str, str]  # of the base as it was loaded, and of its unquantized parts
    checksums: dict[str, str] = field(default_factory=dict)  # of the weights; early releases have none
    step: int | None = None  # only in a run's final/
    processor_kwargs: dict[str, Any] | None = None  # only for a model with a vision tower
    system_prompt: str | None = None  # of its training

    def write(self, folder: Path) -> None:
        """Writes `rlhf.json` into the model's folder."""
        values = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        text = json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2)
        storage.write_whole(folder / RECORD_FILE, text)

    def verify(self, folder: Path) -> None:
        """Raises if a file of the model differs from its checksum."""
        try:
            storage.verify(folder, self.checksums)
        except (OSError, ValueError) as error:
            raise DamagedModel(folder, describe(error)) from None


def read_record(folder: Path) -> Record | None:
    """Reads a saved model's `rlhf.json`. None for a model that rlhf did not write."""
    if not (file := folder / RECORD_FILE).is_file():
        return None
    try:
        values = json.loads(file.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise InputError(f"'{folder}' was written by a newer rlhf. Upgrade to load it.")
        return Record(
            **{each.name: values[each.name] for each in dataclasses.fields(Record) if each.name in values}
        )
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedModel(folder, f"{RECORD_FILE}: {describe(error)}") from None
