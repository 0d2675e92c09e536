"""What CSV files and workbooks share: a header somewhere near the top, and cells that are text."""

from collections import Counter
from collections.abc import Collection, Iterator

from rlhf.data.rows import Rows
from rlhf.errors import InputError

HEADER_WITHIN = 50  # lines
QUOTING = 'Put a cell that holds a separator or a line break in quotes, and write " inside it as "".'
_SPACES_MATTER = ("completion", "chosen", "rejected")  # raw text is joined to its prompt as it is
_TOTALS = ("total", "totals", "grand total", "sum")

Record = tuple[str, list[str], str]  # its origin, its cells, and its text as the file has it


def header_ranks(lines: list[list[str]], expected: Collection[str]) -> dict[int, tuple[int, ...]]:
    """Ranks each line as the header: by its expected names, then the table's width, then its place."""
    split = {n: [cell.strip().lower() for cell in cells] for n, cells in enumerate(lines)}
    split = {index: cells for index, cells in split.items() if any(cells)}
    widths = Counter(map(len, split.values()))
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    ranks: dict[int, tuple[int, ...]] = {}
    for index, cells in split.items():
        known = min(len(set(cells) & set(expected)), 2)
        filled = sum(map(bool, cells))
        fit = (1 + widths[width] * (width > 1)) * (len(cells) == width)
        ranks[index] = (known, fit, int(filled > 1), -index)
    return ranks


def table_rows(records: Iterator[Record], name: str, skipped: int, notes: list[str]) -> Rows:
    """The first record is the header, and `skipped` lines stood above it. An empty cell is absent."""
    origin, cells, _ = next(records, ("", [""], ""))
    header, names = cells, _names(cells, origin)
    least = len(names) - (not header[-1].strip())
    counts = Counter({"lines above the header skipped": skipped})
    for origin, cells, source in records:
        if cells == header:
            counts["repeats of the header skipped"] += 1
            continue
        if source.strip() == "```":
            raise InputError(f"{origin} is a code fence. Remove it.")
        if len(cells) < least or any(map(str.strip, cells[len(names) :])):
            raise InputError(f"{origin} has {len(cells)} cells, and the header {least}. {QUOTING}")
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


def _names(header: list[str], origin: str) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, start=1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{origin}: the column '{name}' appears twice. Rename or remove one.")
    return names
