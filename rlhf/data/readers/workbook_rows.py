"""Reads one sheet of an Excel workbook. Every cell becomes text, as it would in a CSV file."""

import datetime
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rlhf.data.readers.hub import choose_split
from rlhf.data.readers.tables import HEADER_WITHIN, header_ranks, table_rows
from rlhf.data.readers.text_files import check_expansion
from rlhf.data.rows import Rows
from rlhf.errors import InputError, describe
from rlhf.recipe.data import ReadSettings

Grid = dict[int, list[str]]  # the rows that hold anything, by their numbers


def read_workbook(
    path: Path, name: str, settings: ReadSettings, expected: Collection[str], notes: list[str]
) -> Rows:
    """Yields the rows of the workbook's chosen sheet."""
    values, formulas = _load(path, data_only=True), _load(path, data_only=False)
    sheets = {s.title: s for s in values.worksheets if s.sheet_state == "visible" or settings.split}
    filled = [title for title, each in sheets.items() if any(map(any, each.values))]
    tables = [title for title in filled if _names_a_column(sheets[title], expected)]
    if not filled:
        return
    title = filled[0]
    if settings.split or filled[1:]:
        title = choose_split(filled if settings.split else tables or filled, name, settings, notes, "sheet")
    grid = _grid(sheets[title], formulas[title], name, notes)
    ranks = header_ranks(list(grid.values())[:HEADER_WITHIN], expected)
    start = max(ranks, key=ranks.__getitem__, default=0)
    records = [(f"{name} row {number}", cells, "") for number, cells in grid.items()]
    yield from table_rows(iter(records[start:]), name, start, notes)


def _load(path: Path, data_only: bool) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"{path} is a workbook. Save it as CSV, or: pip install 'rlhf[xlsx]'") from None
    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(each.file_size for each in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
            return openpyxl.load_workbook(path, data_only=data_only, keep_links=False)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # zip, XML and openpyxl each have errors of their own
        raise InputError(
            f"{path} is not a readable workbook ({describe(error)}). Save it as .xlsx, with no password."
        ) from None


def _names_a_column(sheet: Any, expected: Collection[str]) -> bool:
    top = sheet.iter_rows(max_row=HEADER_WITHIN, values_only=True)
    return any(str(value).strip().lower() in expected for row in top for value in row)


def _grid(sheet: Any, formulas: Any, name: str, notes: list[str]) -> Grid:
    """It visits only the cells that exist, since formatting may reach a sheet's last row and column."""
    texts: dict[tuple[int, int], str] = {}
    counts = Counter[str]()
    for place, cell in sheet._cells.items():
        is_uncomputed = (
            cell.value is None and cell.data_type == "n" and formulas.cell(*place).data_type == "f"
        )
        if is_uncomputed or cell.data_type == "e":
            problem = "a formula that was never computed" if is_uncomputed else f"the error {cell.value}"
            raise InputError(f"{name} cell {cell.coordinate} holds {problem}. Fix it in Excel, and save.")
        if cell.value is not None and (text := _text(cell.value, cell.number_format)).strip():
            texts[place] = text
            counts["dates or times, which Excel may have made of text such as 1/2"] += cell.is_date
    for merged in sheet.merged_cells.ranges:  # such a cell belongs to each of its rows
        if shared := texts.get((merged.min_row, merged.min_col)):
            texts |= {(row, merged.min_col): shared for row in range(merged.min_row, merged.max_row + 1)}
    notes += [f"{name}: {count} {what}" for what, count in counts.items() if count]
    rows, columns = (sorted({place[axis] for place in texts}) for axis in (0, 1))
    return {row: [texts.get((row, column), "") for column in columns] for row in rows}


def _text(value: Any, number_format: str) -> str:
    from openpyxl.utils.escape import unescape

    match value:
        case str():
            return unescape(value).replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() | float() if number_format.endswith(("\\%", '"%"')):  # a sign that scales nothing
            return f"{value:.15g}%"
        case int() | float() if number_format.endswith("%"):
            return f"{value * 100:.15g}%"
        case int() if re.fullmatch("0+", number_format):
            return f"{value:0{len(number_format)}d}"
        case float():
            return f"{value:.15g}"  # the digits that Excel keeps
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
        case datetime.time() if "s" not in number_format:
            return f"{value.hour}:{value.minute:02d}"
    return str(value)
