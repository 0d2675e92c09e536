"""Finds what a data path stands for, and hands each file to the reader of its format."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

from rlhf.data.readers.csv_rows import read_csv
from rlhf.data.readers.hub import is_saved, read_repository, saved_files
from rlhf.data.readers.json_rows import read_json
from rlhf.data.readers.python_rows import read_given
from rlhf.data.readers.text_files import open_text
from rlhf.data.readers.workbook_rows import read_workbook
from rlhf.data.rows import Rows
from rlhf.errors import InputError, suggest
from rlhf.given import PREFIX, value_of
from rlhf.recipe.data import ReadSettings
from rlhf.recipe.paths import SEEDS, is_hub_data, matching_files

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_WORKBOOKS = (".xlsx", ".xlsm")
_JSON = (".jsonl", ".ndjson", ".json")
_ARROW = (".parquet", ".arrow")
_MAX_SEEDS = 10**7


def read_rows(
    source: Path | str, settings: ReadSettings, expected: Collection[str], notes: list[str]
) -> Rows:
    """Yields a data set's rows. `expected` are likely columns, and `notes` gets what was guessed."""
    if str(source).startswith(PREFIX):
        yield from read_given(value_of(str(source)), settings, notes)
        return
    path = Path(source)
    read_files = partial(_read_files, settings=settings, expected=expected, notes=notes)
    try:
        if path.is_dir() and is_saved(path):
            files = saved_files(path, settings, notes)
        elif path.is_dir() or is_hub_data(str(path), Path.cwd()):
            yield from read_repository(str(path), settings, notes, read_files)
            return
        elif settings.subset or (settings.split and path.suffix.lower() not in _WORKBOOKS):
            raise InputError(
                f"Only hub and saved data sets have a 'split' or 'subset', not {path}. Remove it."
            )
        elif str(path).startswith(SEEDS):
            yield from _seeds(str(path))
            return
        elif not (files := matching_files(path)):
            raise _missing(path)
        yield from read_files(files)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None


def _read_files(
    files: list[Path], settings: ReadSettings, expected: Collection[str], notes: list[str]
) -> Rows:
    are_distinct = len({file.name for file in files}) == len(files)
    for file in files:
        yield from _read_file(file, file.name if are_distinct else str(file), settings, expected, notes)


def _read_file(
    path: Path, name: str, settings: ReadSettings, expected: Collection[str], notes: list[str]
) -> Rows:
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if ending in _ARROW:
        from rlhf.data.readers.arrow_rows import read_arrow

        yield from read_arrow(path, name, is_parquet=ending == ".parquet")
    elif ending in _WORKBOOKS:
        yield from read_workbook(path, name, settings, expected, notes)
    elif ending in _SEPARATORS:
        with open_text(path, settings.encoding, notes) as text:
            yield from read_csv(text, name, _SEPARATORS[ending], expected, notes)
    elif ending in _JSON:
        with open_text(path, settings.encoding, notes) as text:
            yield from read_json(text, name, as_lines=ending != ".json")
    else:
        endings = ", ".join([*_JSON, *_SEPARATORS, *_WORKBOOKS, *_ARROW])
        raise InputError(f"Cannot read {path}. Save it as one of {endings}.")


def _missing(path: Path) -> InputError:
    if re.search(r"[*?]", str(path)):
        return InputError(f"No file matches {path}. Check the pattern.")
    advice = suggest(path.name, (each.name for each in path.parent.glob("*")))
    return InputError(
        f"The data file {path} does not exist. {advice if advice.endswith('?') else 'Check the path.'}"
    )


def _seeds(text: str) -> Rows:
    """For environments that make up their own tasks."""
    if not (found := re.fullmatch(rf"{SEEDS}(\d{{1,18}})\.\.(\d{{1,18}})", text)):
        raise InputError(f"'{text}' should have the form {SEEDS}FIRST..LAST, as in {SEEDS}0..999.")
    if len(seeds := range(int(found[1]), int(found[2]) + 1)) > _MAX_SEEDS:
        raise InputError(f"'{text}' is more than {_MAX_SEEDS:,} seeds. Take fewer.")
    return ((f"seed {seed}", {"seed": seed}) for seed in seeds)
