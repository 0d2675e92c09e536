"""Reads JSON Lines and JSON arrays a row at a time, whichever ending the file has."""

import json
import re
from typing import TextIO

import jiter

from rlhf.data.readers.text_files import read_lines, refuse_stray_bytes
from rlhf.data.rows import MAX_ROW_SIZE, Row, Rows, too_large
from rlhf.errors import InputError

MAX_DEPTH = 200  # jiter's
_CHUNK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


def read_json(text: TextIO, name: str, as_lines: bool) -> Rows:
    """Yields the rows of a JSON array or of JSON Lines."""
    is_array = text.read(4096).removeprefix("\ufeff").lstrip().startswith("[")
    text.seek(0)
    if is_array or not as_lines:
        yield from _read_values(_Cursor(text, name))
        return
    for number, line in enumerate(read_lines(text, name), start=1):
        if line and not line.isspace():
            yield (origin := f"{name} line {number}"), _parse(line.rstrip(), origin)


def _parse(source: str, origin: str) -> Row:
    try:
        # It shares short strings between rows, and refuses half a surrogate pair, which no tokenizer takes.
        row = jiter.from_json(source.encode(), catch_duplicate_keys=True)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep(origin) from None
        if repeated := re.search(r'duplicate key "(.*)"', str(error)):
            raise InputError(f"{origin}: the key '{repeated[1]}' appears twice. Keep one.") from None
        if source.startswith(("```", "//", "#")):
            raise InputError(
                f"{origin} is a comment or a code fence, which is not JSON. Remove it."
            ) from None
        problem = str(error).replace(" at line 1 column", ", column")
        raise InputError(f"{origin} is not JSON ({problem}). Write one whole object per line.") from None
    if not isinstance(row, dict):
        raise InputError(f'{origin} should be one object, such as {{"prompt": "...", "answer": "..."}}.')
    return row


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin} is nested over {MAX_DEPTH} levels deep. Flatten or remove the row.")


def _read_values(cursor: "_Cursor") -> Rows:
    """Objects in one array, or one after the other."""
    in_array = cursor.skip("[")
    count = 0
    while not (cursor.skip("]") if in_array else cursor.peek() == ""):
        if in_array and count and not cursor.skip(","):
            raise cursor.broken("',' or ']' should follow a row" if cursor.peek() else "the file ends early")
        count += 1
        cursor.peek()
        origin = f"{cursor.name} line {cursor.line}"
        if cursor.line == 1 and count > 1:  # all of it may be on one line
            origin = f"{cursor.name} row {count}"
        yield origin, _parse(cursor.take_value(origin), origin)
    if cursor.peek():
        raise cursor.broken("more follows the array's end")


class _Cursor:
    """A place in a file, of which only a little is in memory."""

    def __init__(self, text: TextIO, name: str) -> None:
        self.name = name
        self.line = 1
        self._text = text
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def take_value(self, origin: str) -> str:
        while True:
            try:
                end = _DECODER.raw_decode(self._buffer, self._at)[1]
                break
            except RecursionError:
                raise _too_deep(origin) from None
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if is_cut and len(self._buffer) - self._at > MAX_ROW_SIZE:
                    raise too_large(origin) from None
                if not (is_cut and self._read_more()):
                    self._move(error.pos)
                    raise self.broken(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except ValueError:
                raise InputError(f"{origin} has a number of thousands of digits. Put it in quotes.") from None
        if len(source := self._buffer[self._at : end]) > MAX_ROW_SIZE:
            raise too_large(origin)
        self._move(end)
        return source

    def broken(self, problem: str) -> InputError:
        return InputError(
            f"{self.name} line {self.line} is not JSON ({problem}). "
            "Look there for a missing quote or bracket, a comment or code fence, or a comma too many."
        )

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        if more := self._text.read(max(_CHUNK, len(rest))):  # doubles, so that a long row takes few tries
            self._buffer, self._at = rest + more, 0
            refuse_stray_bytes(self._buffer, self.name, self.line)
        return bool(more)
