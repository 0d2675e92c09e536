"""Looks columns up by name in any letter case, and checks the messages in them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.data.readers import Row, read_rows, without_nulls
from rlhf.episode import Message
from rlhf.errors import InputError, suggest
from rlhf.recipe.paths import SEEDS

MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio")
ROLES = ("system", "developer", "user", "assistant", "tool")
_MOST_SEEDS = 10**7


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[tuple[str, Row]]  # each with its origin
    names: list[str]

    @classmethod
    def read(cls, path: Path) -> "Table":
        rows = _seeds(str(path)) if str(path).startswith(SEEDS) else list(read_rows(path))
        if not rows:
            raise InputError(f"{path} has no rows.")
        table = cls(path, rows, _column_names(row for _, row in rows))
        if media := table.find(MEDIA_COLUMNS):
            raise InputError(f"{path} has the column '{media}', and only text is supported. Remove it.")
        return table

    def find(self, usual: Iterable[str], named: str | None = None, setting: str = "") -> str | None:
        """The column that a `setting` names, or else the first of the usual ones that the file has."""
        found = _first_present([named] if named else usual, self.names)
        if named and found is None:
            raise InputError(f"{setting}: {self.path} has no column '{named}'. {suggest(named, self.names)}")
        return found


def _seeds(text: str) -> list[tuple[str, Row]]:
    """For environments that make up their own tasks."""
    if not (found := re.fullmatch(rf"{SEEDS}(\d{{1,18}})\.\.(\d{{1,18}})", text)):
        raise InputError(f"'{text}' should have the form {SEEDS}FIRST..LAST, as in {SEEDS}0..999.")
    if len(seeds := range(int(found[1]), int(found[2]) + 1)) > _MOST_SEEDS:
        raise InputError(f"'{text}' is more than {_MOST_SEEDS:,} seeds. Take fewer.")
    return [(f"seed {seed}", {"seed": seed}) for seed in seeds]


def _column_names(rows: Iterable[Row]) -> list[str]:
    """Every column that holds a value in some row, and the fields of struct columns as `column.field`."""
    names: dict[str, None] = {}
    for row in rows:
        for name, value in row.items():
            if value is not None and value != []:
                names[name] = None
            if isinstance(value, dict):
                names.update(dict.fromkeys(f"{name}.{field}" for field in value))
    return list(names)


def _first_present(wanted: Iterable[str], names: list[str]) -> str | None:
    spellings = {name.strip().lower(): name for name in names} | {name: name for name in names}
    found = (spellings.get(name) or spellings.get(name.lower()) for name in wanted)
    return next((name for name in found if name), None)


def cell(row: Row, column: str | None) -> Any:
    if column is None or column in row:
        return row.get(column or "")
    struct, _, field = column.partition(".")
    if field:
        return row[struct].get(field) if isinstance(row.get(struct), dict) else None
    return row.get(_first_present([column], list(row)) or "")


def checked_message(message: Any, origin: str) -> Message:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise InputError(f"{origin}: each message needs a 'role' out of {ROLES}, unlike {message!r:.80}.")
    if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
        raise InputError(f"{origin}: each message needs text as its 'content', unlike {message!r:.80}.")
    return without_nulls(message)
