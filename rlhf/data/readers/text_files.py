"""Opens a text file however it was saved: packed with gzip or not, in any encoding, with any line ends."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from rlhf.data.rows import MAX_ROW_SIZE, too_large
from rlhf.errors import InputError
from rlhf.text_encoding import detect_encoding, is_unicode

MAX_EXPANSION = 300  # of gzip; real data gives 3 to 30
ALWAYS_UNPACKED = 2**26  # bytes
_STRAY_BYTE = re.compile("[\ud800-\udfff]")
_FIX = "Save the file as UTF-8, or name its code page with data.encoding."


@contextmanager
def open_text(path: Path, stated: str | None, notes: list[str]) -> Iterator[TextIO]:
    """Opens a file as text, in the stated encoding or else the detected one."""
    try:
        data = _unpacked(path)
        found = detect_encoding(data)
        if not stated and not is_unicode(found):
            _refuse_damaged_utf8(data, path.name)
            notes.append(f"{path.name} is not UTF-8 and was read as {found}; data.encoding names another")
        elif stated and not is_unicode(stated) and found.startswith("utf"):
            notes.append(
                f"{path.name} was read as {stated}, but looks like {found}; if so, set its 'encoding'"
            )
        # Undecodable bytes become surrogates, so that the error can name their line.
        yield io.TextIOWrapper(io.BytesIO(data), stated or found, "surrogateescape")
    except UnicodeError as error:
        raise InputError(f"{path} is not valid text ({error}). {_FIX}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or pack it again.") from None


def _refuse_damaged_utf8(data: bytes, name: str) -> None:
    """For the sake of a few stray bytes, a code page would garble all the other lines."""
    text = data.decode(errors="surrogateescape")
    accented = [line for line in text.splitlines() if not line.isascii()]
    if 2 * sum(bool(_STRAY_BYTE.search(line)) for line in accented) <= len(accented):
        refuse_stray_bytes(text, name, 1)


def _unpacked(path: Path) -> bytes:
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or a zip archive. Save it as .xlsx or CSV, or unpack it.")
    if not data.startswith(b"\x1f\x8b"):
        return data
    with gzip.open(io.BytesIO(data)) as file:  # measured first, so that too large a file is never held
        while file.read(2**20):
            check_expansion(path, file.tell())
    return gzip.decompress(data)


def check_expansion(path: Path, unpacked_bytes: int) -> None:
    """Refuses a compressed file that unpacks to an implausible size."""
    if unpacked_bytes > max(ALWAYS_UNPACKED, MAX_EXPANSION * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size. If that is right, unpack it first, "
            "or save a workbook as CSV."
        )


def read_lines(text: TextIO, name: str) -> Iterator[str]:
    """Yields lines, and refuses one that is too long or holds undecodable bytes."""
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_SIZE + 1), ""), start=1):
        if len(line) > MAX_ROW_SIZE:
            raise too_large(f"{name} line {number}")
        if not line.isascii():
            refuse_stray_bytes(line, name, number)
        yield line.removeprefix("\ufeff")  # files that were joined keep their marks


def refuse_stray_bytes(text: str, name: str, first_line: int) -> None:
    """Raises an error that names the line if the text holds undecodable bytes."""
    if stray := _STRAY_BYTE.search(text):
        line = first_line + text.count("\n", 0, stray.start())
        raise InputError(f"{name} line {line} holds bytes that are not text in a known encoding. {_FIX}")
