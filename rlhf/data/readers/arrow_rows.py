"""Reads parquet and Arrow with no pandas between, which would turn integers into floats."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rlhf.data.rows import MAX_ROW_SIZE, Row, Rows, too_large
from rlhf.errors import InputError

BATCH_ROWS = 1024


def read_arrow(path: Path, name: str, is_parquet: bool) -> Rows:
    """Yields the rows of a parquet or Arrow file."""
    try:
        yield from rows_of(_parquet_batches(path) if is_parquet else _arrow_batches(path), name)
    except (pyarrow.ArrowException, ValueError, RecursionError) as error:
        kind = "parquet" if is_parquet else "Arrow"
        raise InputError(f"{path} is not a readable {kind} file ({error}). Write it again.") from None


def _parquet_batches(path: Path) -> Iterator[Any]:
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def _arrow_batches(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            yield from pyarrow.ipc.open_stream(file)
        else:
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))


def rows_of(batches: Iterable[Any], name: str) -> Rows:
    """Yields the rows of Arrow batches as plain Python objects, each with its origin."""
    number = 0
    for batch in batches:
        for index in range(len(batch)) if batch.nbytes > MAX_ROW_SIZE else ():
            if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                raise too_large(f"{name} row {number + index + 1}")
        for row in _objects(batch.schema.names, batch.columns, len(batch)):
            number += 1
            yield f"{name} row {number}", row


def _objects(names: list[str], columns: list[Any], count: int) -> list[Row]:
    """Arrow gives every row every key, as a null where it was absent. Those are left out again."""
    objects: list[Row] = [{} for _ in range(count)]
    for name, column in zip(map(sys.intern, names), columns, strict=True):
        for each, value in zip(objects, _values(column), strict=True):
            if value is not None:
                each[name] = value
    return objects


def _values(array: Any) -> list[Any]:
    """A column at a time, which is faster than `to_pylist` and lets equal texts share their memory."""
    array = array.combine_chunks() if isinstance(array, pyarrow.ChunkedArray) else array
    kind = array.type
    values: list[Any]
    if isinstance(kind, pyarrow.StructType):
        values = _objects([field.name for field in kind], array.flatten(), len(array))
    elif pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        items = iter(_values(array.flatten()))
        values = [list(islice(items, length or 0)) for length in array.value_lengths().to_pylist()]
    elif pyarrow.types.is_string(kind) or pyarrow.types.is_large_string(kind):
        shared: dict[str | None, str | None] = {}
        return [shared.setdefault(text, text) for text in array.to_pylist()]
    elif getattr(kind, "extension_name", "") == "arrow.json":  # how `datasets` stores mixed types
        return [text and json.loads(text) for text in array.storage.to_pylist()]
    else:
        return array.to_pylist()
    if not array.null_count:
        return values
    return [each if valid else None for each, valid in zip(values, array.is_valid().to_pylist(), strict=True)]
