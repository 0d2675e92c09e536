"""What a model's path holds: whole weights, or an adapter and the name of its base."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from rlhf.errors import InputError, describe
from rlhf.models.record import RECORD_FILE, DamagedModel, Record, read_record
from rlhf.recipe.stored import find_beside

ADAPTER_WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Location:
    """A model's folder or hub name, with its revision."""

    path: str  # a folder or a hub name
    revision: str

    def find(self, name: str) -> str | None:
        """The local path of one of its files, downloaded if need be, or None."""
        try:
            return cached_file(self.path, name, revision=self.revision)
        except OSError:
            return None

    def options(self, trust_remote_code: bool) -> dict[str, Any]:
        """The keyword arguments for `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": trust_remote_code}

    def same_as(self, other: "Location") -> bool:
        """Whether both name one model, perhaps by different paths."""
        folders = Path(self.path), Path(other.path)
        return self == other or (all(map(Path.is_dir, folders)) and folders[0].samefile(folders[1]))


@dataclass(frozen=True)
class Source:
    """Where a model's weights come from: whole, or as an adapter on a base."""

    own: Location
    base: Location  # the same, unless this is an adapter
    adapter: LoraConfig | None
    record: Record | None

    @property
    def tokenizer(self) -> Location:
        return self.own if self.adapter is None or self.own.find("tokenizer_config.json") else self.base

    def verify(self) -> None:
        """Refuses weights that are no longer what rlhf saved. It reads them all, so call it once in a run."""
        if not (folder := Path(self.own.path)).is_dir():
            return
        if self.record is not None:
            self.record.verify(folder)
        if self.adapter is not None:
            self.adapter_weights()  # a cut file shows even without a checksum

    def misfit(self, base: Location) -> InputError:
        """The error for an adapter that was made for another base."""
        return InputError(
            f"The adapter '{self.own.path}' does not fit '{base.path}', so it was made for another base. "
            "Correct base_model_name_or_path in its adapter_config.json."
        )

    def adapter_weights(self) -> dict[str, Tensor]:
        """Reads the adapter's tensors."""
        return self._read(ADAPTER_WEIGHTS, "")

    def scalar_head(self) -> Tensor | None:
        """[1, width], under the name that stock sequence classifiers give it."""
        file = ADAPTER_WEIGHTS if self.adapter else "model.safetensors"
        if self.adapter is None and (index := self.own.find("model.safetensors.index.json")):
            file = json.loads(Path(index).read_text())["weight_map"].get("score.weight", file)
        heads = self._read(file, "score.weight") if self.own.find(file) else {}
        return next((head for head in heads.values() if len(head) == 1), None)

    def _read(self, name: str, suffix: str) -> dict[str, Tensor]:
        if (file := self.own.find(name)) is None:
            raise InputError(f"'{self.own.path}' has no {name}. Save its weights as safetensors.")
        try:
            with safe_open(file, framework="pt") as weights:
                return {key: weights.get_tensor(key) for key in weights.keys() if key.endswith(suffix)}  # noqa: SIM118
        except SafetensorError as error:
            raise DamagedModel(Path(file).parent, f"{name}: {error}") from None


def find_source(path: str, revision: str | None) -> Source:
    """Finds a model's base weights, adapter and tokenizer, from a folder or a hub name."""
    own = Location(path, revision or "main")
    if Path(path).is_absolute() and not (own.find("config.json") or own.find("adapter_config.json")):
        advice = (
            "Name its final/." if (Path(path) / "final").is_dir() else "Name a model folder or hub model."
        )
        raise InputError(f"There is no {Path(path) / 'config.json'}. {advice}")
    record = read_record(Path(file).parent) if (file := own.find(RECORD_FILE)) else None
    try:
        file = own.find("adapter_config.json")
        adapter = PeftConfig.from_pretrained(str(Path(file).parent)) if file else None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The settings files of '{path}' are damaged ({describe(error)}).") from None
    if adapter is None:
        return Source(own, own, None, record)
    if not isinstance(adapter, LoraConfig) or not adapter.base_model_name_or_path:
        raise InputError(f"'{path}' is not a LoRA adapter with a named base. Merge it and name the result.")
    base_path = adapter.base_model_name_or_path
    base_path = find_beside(base_path, Path(path).parent) if Path(path).is_absolute() else base_path
    base = Location(base_path, adapter.revision or "main")
    if Path(base.path).is_absolute() and not base.find("config.json"):
        raise InputError(
            f"'{path}' is an adapter for {base.path}, where there is no model. "
            "Put it back, or correct base_model_name_or_path in adapter_config.json."
        )
    return Source(own, base, adapter, record)
