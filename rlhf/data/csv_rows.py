"""Reads CSV and TSV as spreadsheets save them. Every cell stays text, and an empty one is absent."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TextIO

from rlhf.data.rows import MOST_ROW_SIZE, Rows, too_large
from rlhf.data.text_files import read_lines
from rlhf.errors import InputError

_HEADER_WITHIN = 50  # lines
_SPACES_MATTER = ("completion", "chosen", "rejected")  # raw text is joined to its prompt as it is
_TOTALS = ("total", "totals", "grand total", "sum")
_QUOTING = 'Put a cell that holds a separator or a line break in quotes, and write " inside it as "".'


def read_csv(text: TextIO, name: str, separator: str, expected: Collection[str], notes: list[str]) -> Rows:
    """`expected` are names, in lower case, that tell the header from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_SIZE))
    lines = read_lines(text, name)
    opening = list(islice(lines, _HEADER_WITHIN))
    if not opening:
        return
    start, separator = _find_header(opening, separator, expected)
    is_padded = opening[start].count(f"{separator} ") == opening[start].count(separator) > 0
    records = _records(chain(opening[start:], lines), name, start + 1, separator, is_padded)
    origin, cells, _ = next(records, ("", [""], ""))
    header, names = cells, _names(cells, origin)
    least = len(names) - (not header[-1].strip())
    counts = Counter({"lines above the header skipped": sum(bool(each.strip()) for each in opening[:start])})
    for origin, cells, source in records:
        if cells == header:
            counts["repeats of the header skipped"] += 1
            continue
        if source.strip() == "```":
            raise InputError(f"{origin} is a code fence. Remove it.")
        if len(cells) < least or any(map(str.strip, cells[len(names) :])):
            raise InputError(f"{origin} has {len(cells)} cells, and the header {least}. {_QUOTING}")
        row = {}
        for column, cell in zip(names, cells, strict=False):
            if (bare := cell.strip()) != cell and bare and not _keeps_spaces(column, cell, source):
                cell = bare
                counts["cells trimmed of spaces outside quotes"] += 1
            if bare:
                row[column] = cell
        yield origin, row
    if cells[0].strip(" :").lower() in _TOTALS:
        raise InputError(f"{origin} looks like a row of totals. Remove it, or move it up if it is a task.")
    notes += [f"{name}: {count} {what}" for what, count in counts.items() if count]


def _keeps_spaces(column: str, cell: str, source: str) -> bool:
    return column.lower() in _SPACES_MATTER or '"{}"'.format(cell.replace('"', '""')) in source


def _find_header(lines: list[str], usual: str, expected: Collection[str]) -> tuple[int, str]:
    """The first line with expected names; among equals, one as wide as the table, with several cells."""
    candidates = []
    for separator in dict.fromkeys((usual, ",", ";", "\t", "|")):
        split = {index: cells for index, line in enumerate(lines) if any(cells := _cells(line, separator))}
        widths = Counter(map(len, split.values()))
        width = max(widths, key=lambda each: (widths[each], each), default=0)
        for index, cells in split.items():
            known, filled = min(len(set(cells) & set(expected)), 2), sum(map(bool, cells))
            fit = (1 + widths[width] * (width > 1)) * (len(cells) == width)
            candidates.append(((known, fit, filled > 1, -index), index, separator))
    _, index, separator = max(candidates, key=lambda each: each[0], default=((), 0, usual))
    return index, separator


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return [cell.strip().lower() for cell in cells]
    return []


def _records(
    lines: Iterable[str], name: str, number: int, separator: str, is_padded: bool
) -> Iterator[tuple[str, list[str], str]]:
    """Each record that holds anything: its origin, its cells, and its text."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        size = 0
        for line in lines:
            if (size := len(line) + (size if taken else 0)) > MOST_ROW_SIZE:
                raise too_large(f"{name} line {number}")
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(remembered(), delimiter=separator, skipinitialspace=is_padded, strict=True):
            if any(map(str.strip, cells)):
                yield f"{name} line {number}", cells, "".join(taken)
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f"{name} line {number} has a stray or unclosed quote ({error}). {_QUOTING}"
        ) from None


def _names(header: list[str], origin: str) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, start=1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{origin}: the column '{name}' appears twice. Rename or remove one.")
    return names
