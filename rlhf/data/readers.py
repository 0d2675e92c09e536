"""Reads the rows of a file, each with the place where a person would look for it."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhf.errors import InputError

Row = dict[str, Any]

# UTF-32's mark starts with UTF-16's, so it is tried first.
_ENCODING_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Yields ("train.jsonl line 7", row)."""
    readers = {".jsonl": _read_json_lines, ".ndjson": _read_json_lines, ".parquet": _read_parquet}
    if not path.is_file():
        raise InputError(f"The data file {path} does not exist. Check the path.")
    if path.suffix.lower() not in readers:
        raise InputError(f"Cannot read {path}: save it as JSON Lines (.jsonl) or parquet (.parquet).")
    try:
        yield from readers[path.suffix.lower()](path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _read_json_lines(path: Path) -> Iterator[tuple[str, Row]]:
    with path.open("rb") as file:
        start = file.read(4)
    encoding = next((name for mark, name in _ENCODING_MARKS.items() if start.startswith(mark)), "utf-8-sig")
    # Undecodable bytes become surrogates, so that the error can name their line.
    with path.open(encoding=encoding, errors="surrogateescape") as lines:
        try:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    origin = f"{path.name} line {number}"
                    yield origin, _parse_line(line.removeprefix("\ufeff"), origin)
        except UnicodeError:
            raise InputError(f"{path} is not valid {encoding}. Save it as UTF-8.") from None


def _parse_line(line: str, origin: str) -> Row:
    try:
        row = json.loads(line, object_pairs_hook=_refuse_repeated_keys)
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeError:
        raise InputError(f"{origin} holds bytes or escapes that are not text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg}, column {error.colno}"
        raise InputError(f"{origin} is not JSON ({problem}). Write one object per line.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: {error}.") from None
    if not isinstance(row, dict):
        raise InputError(f'{origin} should be one object, such as {{"prompt": "...", "answer": "..."}}.')
    return row


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> Row:
    row: Row = {}
    for key, value in pairs:
        if key in row:
            raise ValueError(f"the key '{key}' appears twice; keep one")
        row[key] = value
    return row


def _read_parquet(path: Path) -> Iterator[tuple[str, Row]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches()
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield f"{path.name} row {number}", without_nulls(row)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable parquet file ({error}). Write it again.") from None


def without_nulls(value: Any) -> Any:
    """Parquet gives every row every key, as a null where it was absent. Templates would render those."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
