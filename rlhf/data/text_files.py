"""Opens a text file however it was saved: packed with gzip or not, in any encoding, with any line ends."""

import gzip
import io
import re
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TextIO, cast

from rlhf.data.rows import MOST_ROW_SIZE, too_large
from rlhf.errors import InputError
from rlhf.recipe.encodings import find_encoding

MOST_EXPANSION = 300  # of gzip; real data gives 3 to 30
ALWAYS_UNPACKED = 2**26  # bytes
_STRAY_BYTE = re.compile("[\ud800-\udfff]")
_FIX = "Save the file as UTF-8, or name its code page with data.encoding."


@contextmanager
def open_text(path: Path, code_page: str | None, notes: list[str]) -> Iterator[TextIO]:
    try:
        with _open_bytes(path) as file:
            chunks = _chunks(file, path)
            encoding = find_encoding(chunks, code_page)
            deque(chunks, maxlen=0)  # so that a file that unpacks too far is refused before it is parsed
        if encoding and not encoding.startswith("utf") and not code_page:
            notes.append(f"{path.name} is not UTF-8 and was read as {encoding}; data.encoding names another")
        # Undecodable bytes become surrogates, so that the error can name their line.
        with io.TextIOWrapper(_open_bytes(path), encoding or "utf-8", "surrogateescape") as text:
            yield text
    except UnicodeError as error:
        raise InputError(f"{path} is not valid text ({error}). {_FIX}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or pack it again.") from None


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is a workbook or a zip archive. Save its table as CSV, or unpack it.")
    return cast(IO[bytes], gzip.open(path)) if start.startswith(b"\x1f\x8b") else path.open("rb")


def _chunks(file: IO[bytes], path: Path) -> Iterator[bytes]:
    most = max(ALWAYS_UNPACKED, MOST_EXPANSION * path.stat().st_size)
    while chunk := file.read(2**20):
        if file.tell() > most:
            raise InputError(
                f"{path} unpacks to over {MOST_EXPANSION} times its size. If that is right, unpack it first."
            )
        yield chunk


def read_lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MOST_ROW_SIZE + 1), ""), start=1):
        if len(line) > MOST_ROW_SIZE:
            raise too_large(f"{name} line {number}")
        if not line.isascii():
            refuse_stray_bytes(line, name, number)
        yield line.removeprefix("\ufeff")  # files that were joined keep their marks


def refuse_stray_bytes(text: str, name: str, first_line: int) -> None:
    if stray := _STRAY_BYTE.search(text):
        line = first_line + text.count("\n", 0, stray.start())
        raise InputError(f"{name} line {line} holds bytes that are not text in a known encoding. {_FIX}")
