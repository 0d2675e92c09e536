"""A role's optimiser state as a safetensors file, one tensor at a time and to any file system.

The safetensors library would need all of it in memory to write it, and a local file to read it.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from rlhf.models.backend import MOMENTS
from rlhf.models.shards import full_shape

_LENGTH_BYTES, _VALUE_BYTES = 8, 4


def write_state(
    file: Path, role: str, weights: dict[str, nn.Parameter], state: Iterator[tuple[str, Tensor]]
) -> None:
    """Writes a role's trainable weights and Adam's state to one file."""
    header, offset = {}, 0
    for name, weight in weights.items():
        shapes = {key: list(full_shape(weight)) for key in (name, *(f"{name}/{each}" for each in MOMENTS))}
        shapes[f"{name}/step"] = []
        for key, shape in shapes.items():
            start, offset = offset, offset + _VALUE_BYTES * math.prod(shape)
            header[f"{role}/{key}"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, offset]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for (promised, entry), (key, tensor) in zip(header.items(), state, strict=True):
            assert (promised, entry["shape"]) == (f"{role}/{key}", list(tensor.shape))
            stream.write(tensor.detach().float().cpu().contiguous().view(-1).numpy().data.cast("B"))


def _in_text_class(key: str) -> str:
    """A weight's name in a checkpoint of format 1 whose model was loaded without its vision tower."""
    return key.replace("model.language_model.", "model.", 1)


@contextmanager
def state_reader(file: Path, role: str) -> Iterator[Callable[[str], Tensor]]:
    """Opens a state file, and gives a function that reads one tensor by its name."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        header = json.loads(stream.read(length))

        def read(key: str) -> Tensor:
            entry = header.get(f"{role}/{key}") or header[f"{role}/{_in_text_class(key)}"]
            start, end = entry["data_offsets"]
            stream.seek(_LENGTH_BYTES + length + start)
            values = torch.frombuffer(bytearray(stream.read(end - start)), dtype=torch.float32)
            return values.view(entry["shape"])

        yield read
