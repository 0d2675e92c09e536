"""Rows that are given in Python: a list of dictionaries, a `datasets.Dataset`, or a data frame."""

import os
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any

from rlhf.data.readers.hub import choose_split
from rlhf.data.rows import Rows
from rlhf.errors import InputError, describe
from rlhf.images import BadImage, as_reference
from rlhf.recipe.data import ReadSettings

_NAME = "the data"


def read_given(data: Any, settings: ReadSettings, notes: list[str]) -> Rows:
    """Yields copies, so the caller's own rows stay as they are."""
    if isinstance(data, Mapping):  # a DatasetDict
        data = data[choose_split(list(data), _NAME, settings, notes)]
    elif settings.split or settings.subset:
        raise InputError("These rows have no splits or subsets. Remove 'split' and 'subset'.")
    if not hasattr(data, "__len__"):
        raise InputError("A streamed data set has no length. Give a part of it, as in list(data.take(1000)).")
    is_dataset = hasattr(data, "with_format")
    if not (isinstance(data, list | tuple) or (is_dataset and data.format["type"] == "custom")):
        yield from _arrow_rows(data, is_dataset)
        return
    for number, row in enumerate(data, 1):
        origin = f"{_NAME} row {number}"
        if not isinstance(row, Mapping):
            raise InputError(f"{origin} should be a dictionary, as in {{'prompt': TEXT}}, not {row!r:.60}.")
        yield origin, {str(name): _plain(value, origin) for name, value in row.items() if value is not None}


def _arrow_rows(data: Any, is_dataset: bool) -> Rows:
    import pyarrow

    from rlhf.data.readers.arrow_rows import BATCH_ROWS, rows_of

    try:
        batches = (
            data.with_format("arrow").iter(BATCH_ROWS) if is_dataset else pyarrow.table(data).to_batches()
        )
    except pyarrow.ArrowException as error:
        raise InputError(f"The data frame cannot be read ({describe(error)}). Give a list of rows.") from None
    return rows_of(batches, _NAME)


def _plain(value: Any, origin: str) -> Any:
    """A task's id is a hash of its row, so a row holds only what reads the same in every process."""
    if isinstance(value, Mapping):
        return {name: _plain(each, origin) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, origin) for each in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), origin)
    if hasattr(value, "getpixel"):
        try:
            return as_reference(value)
        except BadImage as error:
            raise InputError(f"{origin}: {error}.") from None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str | int | float | bytes | date | time | Decimal | None):
        raise InputError(
            f"{origin} holds an object of type {type(value).__name__}. "
            "Give text, numbers, lists, dictionaries or images."
        )
    return value
