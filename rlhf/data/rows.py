"""What the readers of all formats share."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rlhf.errors import InputError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with the place where a person would look: "train.jsonl line 7"

MAX_ROW_SIZE = 2**24  # characters of text, or bytes of Arrow
_MAX_LITERAL_SIGNS = 300_000  # Python's parser takes about 400 bytes for each


def too_large(origin: str) -> InputError:
    """The error for a row above the size limit."""
    return InputError(
        f"{origin} is over {MAX_ROW_SIZE // 2**20} MiB, the limit for one row. Shorten or remove it."
    )


def plain_name(column: str) -> str:
    """Columns match by this: `Ground Truth` is `ground_truth`."""
    return column.strip().lower().replace(" ", "_")


def find_column(row: Row, name: str) -> str | None:
    """The row's own spelling of a column's name, or None."""
    return name if name in row else next((each for each in row if plain_name(each) == name), None)


def parse_cell(text: str, origin: str) -> Any:
    """JSON, or a Python literal, which is what pandas writes for a list. Raises ValueError for other text."""
    unreadable = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    for parse in (json.loads, ast.literal_eval):
        if parse is ast.literal_eval and sum(map(text.count, "[{(,:+-'\"")) > _MAX_LITERAL_SIGNS:
            raise InputError(
                f"{origin} has a cell with too many values for a Python literal. Write it as JSON."
            )
        with suppress(*unreadable):
            value = parse(text)
            json.dumps(value, ensure_ascii=False).encode()  # refuses sets, and half a surrogate pair
            return value
    raise ValueError(text[:60])


def without_nulls(value: Any, but_in: str | None = None) -> Any:
    """Drops null keys, which parquet adds and templates would render, except under the key `but_in`."""
    if isinstance(value, dict):
        return {k: v if k == but_in else without_nulls(v, but_in) for k, v in value.items() if v is not None}
    if isinstance(value, list):
        return [without_nulls(item, but_in) for item in value]
    return value
