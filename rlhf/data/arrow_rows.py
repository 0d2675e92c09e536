"""Reads parquet and Arrow with no pandas between, which would turn integers into floats."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rlhf.data.rows import MOST_ROW_SIZE, Rows, too_large, without_nulls
from rlhf.errors import InputError

BATCH_ROWS = 256


def read_arrow(path: Path, name: str, is_parquet: bool) -> Rows:
    try:
        yield from rows_of(_parquet_batches(path) if is_parquet else _arrow_batches(path), name)
    except (pyarrow.ArrowException, UnicodeError, RecursionError) as error:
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
    number = 0
    for batch in batches:
        for index in range(len(batch)) if batch.nbytes > MOST_ROW_SIZE else ():
            if batch.slice(index, 1).nbytes > MOST_ROW_SIZE:
                raise too_large(f"{name} row {number + index + 1}")
        with_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for row in batch.to_pylist():
            number += 1
            for field in with_json:
                row[field.name] = _decoded(row[field.name], field.type)
            yield f"{name} row {number}", without_nulls(row)


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types as JSON text."""
    if isinstance(value, dict):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    is_json = value is not None and getattr(kind, "extension_name", "") == "arrow.json"
    return json.loads(value) if is_json else value
