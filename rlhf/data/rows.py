"""What the readers of all formats share."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.errors import InputError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with the place where a person would look: "train.jsonl line 7"

MOST_ROW_SIZE = 2**24  # characters of text, or bytes of Arrow
_SHORT = 32


def too_large(origin: str) -> InputError:
    return InputError(
        f"{origin} is over {MOST_ROW_SIZE // 2**20} MiB, the limit for one row. Shorten or remove it."
    )


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and the garbage collector would search them again and again as they pile up."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def without_nulls(value: Any) -> Any:
    """Parquet gives every row every key, as a null where it was absent. Templates would render those."""
    if isinstance(value, dict):
        kept = {}
        for key, item in value.items():
            if type(item) is str:  # keys, roles and sources repeat in every row, and are stored once
                kept[sys.intern(key)] = sys.intern(item) if len(item) < _SHORT else item
            elif item is not None:
                kept[sys.intern(key)] = without_nulls(item)
        return kept
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
