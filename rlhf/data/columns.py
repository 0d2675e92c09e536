"""A data set's rows, and its columns by name in any letter case."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from rlhf.data.readers.files import read_rows
from rlhf.data.rows import Row, plain_name
from rlhf.errors import InputError, suggest
from rlhf.given import PREFIX
from rlhf.recipe.data import DataSettings, EvalSet, ReadSettings

# The first that a file has is taken. `instruction` precedes `input`, which is only its attachment.
PROMPT_COLUMNS = (
    *("prompt", "messages", "conversations", "conversation"),
    *("question", "problem", "instruction", "query", "input"),
)
SHORT_ANSWER_COLUMNS = ("reward_model.ground_truth", "final_answer", "expected_answer")
ANSWER_COLUMNS = ("answer", "ground_truth", *SHORT_ANSWER_COLUMNS, "solution", "target", "label")
REPLY_COLUMNS = ("completion", "response", "output", "answer", "solution")
SOURCE_COLUMNS = ("data_source", "datasource")
PAIR_COLUMNS = ("chosen", "rejected")
# Other code looks these up in a row, so they get this spelling.
_FIXED_NAMES = ("system", "history", "tools", "chat_template_kwargs", "extra_info", "margin", "seed")
IMAGE_COLUMNS = ("images", "image", "image_paths", "image_path")
_MEDIA = re.compile(r"(image|img|video|audio)s?(_(url|path|file)s?)?|pixel_values|.*\.bytes")


@dataclass(frozen=True)
class Table:
    """A data set's rows as they were read, with its columns by name."""

    path: Path
    settings: ReadSettings
    rows: list[tuple[str, Row]]  # each with its origin
    names: list[str]
    notes: list[str] = field(default_factory=list)  # what was guessed, changed or left out
    defaults: dict[str, set[str | None]] = field(default_factory=dict)  # by key, what is found without it
    folders: dict[str, Path] = field(default_factory=dict)  # by origin, if it was read from several sets

    @classmethod
    def read(
        cls, source: Path | str | list[str], settings: ReadSettings | None = None, limit: int | None = None
    ) -> "Table":
        """Reads a data set of any supported format, or several as one, up to a `limit` of rows."""
        settings = settings or ReadSettings()
        named = (settings.prompt_key, settings.answer_key, settings.chosen_key)
        usual = (*PROMPT_COLUMNS, *ANSWER_COLUMNS, *REPLY_COLUMNS, *PAIR_COLUMNS, "text")
        expected = {name.lower() for name in (*named, *usual) if name}
        sources = source if isinstance(source, list) else [source]
        rows: list[tuple[str, Row]] = []
        found: dict[str, dict[str, Any]] = {}  # the columns, each with its fields
        folders: dict[str, Path] = {}
        notes: list[str] = []
        for number, one in enumerate(sources, 1):
            for origin, row in islice(read_rows(one, settings, expected, notes), limit and limit - len(rows)):
                if len(sources) > 1:  # several files may have one name
                    origin = f"{origin} (part {number})"
                    folders[origin] = folder_of(Path(one))
                rows.append((origin, row))
                _add_names(found, row)
        path = Path(str(sources[0]).removeprefix(PREFIX))
        if not rows:
            raise InputError(f"{path} has no rows.")
        names = [*found, *(f"{name}.{each}" for name, fields in found.items() for each in fields)]
        table = cls(path, settings, rows, _unify_spellings(names, rows), notes, folders=folders)
        table._refuse_unread_media()
        return table

    @property
    def image_column(self) -> str | None:
        return None if self.settings.image_key is False else self.find(IMAGE_COLUMNS, "image_key")

    def _refuse_unread_media(self) -> None:
        """A model that is trained without the medium that its prompts speak of would learn to guess."""
        for name in self.names:
            column = name.removesuffix(".bytes")
            if not (found := _MEDIA.fullmatch(plain_name(name))):
                continue
            if found[1] in ("video", "audio"):
                raise InputError(
                    f"{self._first_with(column)}, and only text and images are supported. Remove it."
                )
            if self.settings.image_key is None and column != self.image_column:
                raise InputError(
                    f"{self._first_with(column)}, which is not read. If it holds the images, name it with "
                    "data.image_key. Otherwise set data.image_key=false."
                )

    def _first_with(self, column: str) -> str:
        origin = next((origin for origin, row in self.rows if cell(row, column)), self.rows[0][0])
        return f"{origin} has the column '{column}'"

    @property
    def name(self) -> str:
        """The source of rows that name none."""
        stated = self.settings.source if isinstance(self.settings, EvalSet) else None
        return stated or re.sub(r"(?i)\.[a-z]+(\.gz)?$", "", self.path.name)

    def folder(self, origin: str) -> Path:
        """Where the paths of that row's images start."""
        return self.folders.get(origin) or folder_of(self.path)

    def with_rows(self, rows: list[tuple[str, Row]]) -> "Table":
        """The same table with other rows."""
        return replace(self, rows=rows)

    def find(self, usual: Iterable[str], key: str | None = None) -> str | None:
        """The column that the setting `key` names, or else the first of the usual ones that the file has."""
        named = getattr(self.settings, key) if key else None
        spellings = {plain_name(name): name for name in self.names} | {name: name for name in self.names}

        def first_of(names: Iterable[str]) -> str | None:
            return next(filter(None, (spellings.get(e) or spellings.get(plain_name(e)) for e in names)), None)

        default = first_of(usual)
        if key:
            self.defaults.setdefault(key, set()).add(default)
        if not named:
            return default
        if (column := first_of([named])) is None and all(cell(row, named) is None for _, row in self.rows):
            raise InputError(f"data.{key}: {self.path} has no column '{named}'. {suggest(named, self.names)}")
        return column or named


def read_training_table(data: DataSettings, part: str | None) -> Table:
    """`data.train`, or that part of `data.mix`."""
    if part is None:
        return Table.read(data.train or [], data, data.limit)
    return Table.read(data.mix[part].path, data.mix[part].with_defaults(data), data.limit)


def folder_of(path: Path) -> Path:
    """Where the paths of a data set's images start."""
    return path if path.is_dir() else path.parent


def cell(row: Row, column: str | None) -> Any:
    """A row's value in a column, which may be nested. None if there is none."""
    if column is None or column in row:
        return row[column] if column else None
    holder, key = holder_of(row, column)
    return None if holder is None else holder[key]


def holder_of(value: Any, path: str) -> tuple[Any, Any]:
    """The innermost mapping or list that `a.b.0.c` reaches and the key in it, or None for both."""
    if isinstance(value, dict) and path in value:
        return value, path
    first, _, rest = path.partition(".")
    if isinstance(value, list) and first.isdecimal() and int(first) < len(value):
        return holder_of(value[int(first)], rest) if rest else (value, int(first))
    return holder_of(value.get(first), rest) if isinstance(value, dict) and rest else (None, None)


def _add_names(names: dict[str, dict[str, Any]], row: Row) -> None:
    """Adds the columns in which this row has a value, each with its fields. It also turns NaN into None."""
    for name, value in row.items():
        if isinstance(value, float) and value != value:  # NaN, which is pandas' empty cell
            row[name] = None
        elif name not in names and value not in (None, [], ""):
            names[name] = {}
        if isinstance(value, dict):
            names[name] |= value


def _unify_spellings(names: list[str], rows: list[tuple[str, Row]]) -> list[str]:
    """`Answer` in one file and `answer` in the next are one column, unless a row has both."""
    first = {name: name for name in _FIXED_NAMES}
    renamed = {name: usual for name in names if (usual := first.setdefault(plain_name(name), name)) != name}
    kept = set()
    for _, row in rows if renamed else ():
        for name in [name for name in row if name in renamed]:
            if renamed[name] in row:
                kept.add(name)
            else:
                row[renamed[name]] = row.pop(name)
    return list(dict.fromkeys(name if name in kept else renamed.get(name, name) for name in names))
