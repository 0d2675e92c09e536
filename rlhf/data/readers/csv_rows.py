"""Reads CSV and TSV as spreadsheets save them. Every cell stays text, and an empty one is absent."""

import csv
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TextIO

from rlhf.data.readers.tables import HEADER_WITHIN, QUOTING, Record, header_ranks, table_rows
from rlhf.data.readers.text_files import read_lines
from rlhf.data.rows import MAX_ROW_SIZE, Rows, too_large
from rlhf.errors import InputError


def read_csv(text: TextIO, name: str, separator: str, expected: Collection[str], notes: list[str]) -> Rows:
    """`expected` are names, in lower case, that tell the header from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = read_lines(text, name)
    opening = list(islice(lines, HEADER_WITHIN))
    if not opening:
        return
    start, separator = _find_header(opening, separator, expected)
    is_padded = opening[start].count(f"{separator} ") == opening[start].count(separator) > 0
    records = _records(chain(opening[start:], lines), name, start + 1, separator, is_padded)
    yield from table_rows(records, name, sum(bool(each.strip()) for each in opening[:start]), notes)


def _find_header(lines: list[str], usual: str, expected: Collection[str]) -> tuple[int, str]:
    """The line and the separator that look most like a header."""
    candidates = [
        (rank, index, separator)
        for separator in dict.fromkeys((usual, ",", ";", "\t", "|"))
        for index, rank in header_ranks([_cells(line, separator) for line in lines], expected).items()
    ]
    _, index, separator = max(candidates, key=lambda each: each[0], default=((), 0, usual))
    return index, separator


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return []


def _records(
    lines: Iterable[str], name: str, number: int, separator: str, is_padded: bool
) -> Iterator[Record]:
    """Each record that holds anything."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        size = 0
        for line in lines:
            if (size := len(line) + (size if taken else 0)) > MAX_ROW_SIZE:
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
        raise InputError(f"{name} line {number} has a stray or unclosed quote ({error}). {QUOTING}") from None
