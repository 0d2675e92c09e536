"""A role's weights and optimiser state as safetensors files, one tensor at a time and to any file system.

    one device   ROLE.safetensors           ROLE/KEY         whole tensors
    ZeRO         ROLE.rank-N.safetensors    ROLE/KEY@START   flat fragments, and a `crc32` of each

The safetensors library would need all of it in memory to write it, and a local file to read it.
"""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlhf.errors import InputError
from rlhf.models.backend import Fragment, ReadState
from rlhf.storage import is_url

_LENGTH_BYTES, _VALUE_BYTES, _SUMS = 8, 4, "crc32"
_Layout = dict[str, list[int]]  # each tensor's shape, by its name in the file


def state_file(folder: Path, role: str, rank: int | None) -> Path:
    """Where a role's state is saved. `rank` is None for a learner that holds all of it."""
    return folder / (f"{role}.safetensors" if rank is None else f"{role}.rank-{rank}.safetensors")


def write_state(file: Path, role: str, fragments: Callable[[], Iterable[Fragment]]) -> None:
    """Writes a role's state. It goes through the fragments more than once, first for their shapes."""
    names = {key: key if start is None else f"{key}@{start}" for key, start, _ in fragments()}
    layout = {f"{role}/{names[key]}": list(values.shape) for key, _, values in fragments()}
    has_sums, sums = ".rank-" in file.name, []
    with file.open("wb") as stream:
        stream.write(_header(layout | ({_SUMS: [len(layout)]} if has_sums else {})))
        for *_, values in fragments():
            stream.write(data := values.detach().float().cpu().contiguous().view(-1).numpy().data.cast("B"))
            sums += [zlib.crc32(data)] if has_sums else []
        stream.write(np.array(sums, "<u4").tobytes())
        if has_sums and not is_url(file):  # the controller's own flush does not reach another node's cache
            stream.flush()
            os.fsync(stream.fileno())


def _header(layout: _Layout) -> bytes:
    header, offset = {}, 0
    for name, shape in layout.items():
        start, offset = offset, offset + _VALUE_BYTES * math.prod(shape)
        header[name] = {
            "dtype": "U32" if name == _SUMS else "F32",
            "shape": shape,
            "data_offsets": [start, offset],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


@dataclass(frozen=True)
class _Entry:
    number: int
    start: int  # among its tensor's values
    count: int
    offset: int  # in the file


class _File:
    """It is opened only when it is first asked, so a rank that finds all in its own file reads no other."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack

    @cached_property
    def entries(self) -> dict[str, _Entry]:
        self._stream = self._stack.enter_context(self._path.open("rb"))
        length = int.from_bytes(self._stream.read(_LENGTH_BYTES), "little")
        found = {}
        for number, (name, entry) in enumerate(json.loads(self._stream.read(length)).items()):
            (key, _, start), (first, end) = name.partition("@"), entry["data_offsets"]
            found[key] = _Entry(
                number, int(start or 0), (end - first) // _VALUE_BYTES, _LENGTH_BYTES + length + first
            )
        return found

    @cached_property
    def _sums(self) -> list[int]:
        entry = self.entries[_SUMS]
        return np.frombuffer(self._bytes(entry, 0, entry.count), "<u4").tolist()

    def values(self, entry: _Entry, start: int, stop: int) -> Tensor:
        """A fragment is read whole, since that is what its checksum covers."""
        if _SUMS not in self.entries:
            return torch.frombuffer(self._bytes(entry, start, stop), dtype=torch.float32)
        if zlib.crc32(data := self._bytes(entry, 0, entry.count)) != self._sums[entry.number]:
            raise ValueError(f"{self._path.name} does not match its checksum")
        return torch.frombuffer(data, dtype=torch.float32)[start - entry.start : stop - entry.start]

    def _bytes(self, entry: _Entry, start: int, stop: int) -> bytearray:
        self._stream.seek(entry.offset + _VALUE_BYTES * start)
        return bytearray(self._stream.read(_VALUE_BYTES * (stop - start)))


@contextmanager
def state_reader(folder: Path, role: str, rank: int = 0) -> Iterator[ReadState]:
    """Gives a function that reads any stretch of a tensor, however many ranks have saved it."""
    count = len(list(folder.glob(f"{role}.rank-*.safetensors")))
    ranks: list[int | None] = [(rank + each) % count for each in range(count)] if count else [None]
    with ExitStack() as stack:
        files = [_File(state_file(folder, role, each), stack) for each in ranks]

        def read(key: str, start: int, stop: int) -> Tensor:
            values, missing = torch.empty(stop - start), stop - start
            # In format 1, a model with a vision tower may have been loaded without it.
            names = f"{role}/{key}", f"{role}/{key.replace('model.language_model.', 'model.', 1)}"
            for file in files:
                if missing and (entry := file.entries.get(names[0]) or file.entries.get(names[1])):
                    first, end = max(start, entry.start), min(stop, entry.start + entry.count)
                    if first < end:
                        values[first - start : end - start] = file.values(entry, first, end)
                        missing -= end - first
            if missing:
                raise ValueError(f"it lacks {names[0]}")
            return values

        def explained(key: str, start: int, stop: int) -> Tensor:
            try:
                return read(key, start, stop)
            except (ValueError, LookupError, TypeError) as error:
                raise InputError(
                    f"The checkpoint {folder} is damaged ({error}). Move it away to use an earlier one."
                ) from None

        yield explained
