"""The `math` reward: 1 if the response's final answer equals the reference's, otherwise 0.

One rule finds the final answer on both sides: the last \\boxed{...} or `#### ...` line, whichever comes
later. Without either, it is what math-verify reads from the text: a stated final answer, or else the
last expression. math-verify then compares values, so 1,250 and 1250.0 are equal, as are 1/2 and 0.5.
An answer in words is compared as text, since as a product of symbols "on" would equal "no".
"""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

_MARKER = re.compile(r"\\boxed\s*\{|(?<!#)####(?!#)")
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{3,}(?![A-Za-z(])")
_WORDS = re.compile(r"(?:\\text\w*\{)?\s*([A-Za-z][A-Za-z ]*[A-Za-z])\s*\}?\.?")
_NUMBER = re.compile(
    r"(-?)\\?\$?(-?(?:\d{1,3}(?:(?:\\?,| |\{,\})\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,2})?)"
)

# Its own deadlines turn a slow check into a wrong answer. Ours leave the episode unscored.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def score(response: str, answer: Any) -> float:
    """A list of answers accepts any of them."""
    marked = _marked_answer(response)
    references = [str(one).strip() for one in (answer if isinstance(answer, list) else [answer])]
    return float(any(_matches(response, marked, _marked_answer(one) or one) for one in references))


def _matches(response: str, marked: str | None, reference: str) -> bool:
    if not any(map(str.isalnum, reference)):
        raise ValueError(f"the reference answer {reference[-80:]!r} holds no value to compare with")
    stated = (marked or response).strip()
    if stated == reference:  # math-verify finds no bare "(1,2)" in a text
        return True
    if expected := _WORDS.fullmatch(reference):
        words = _WORDS.fullmatch(stated)
        return words is not None and words[1].lower() == expected[1].lower()
    given = _parse(response) if marked is None else _parse_expression(marked)
    return verify(_parse_expression(reference), given, timeout_seconds=None)


def _marked_answer(text: str) -> str | None:
    for marker in reversed(list(_MARKER.finditer(text))):
        read = _rest_of_line if marker.group() == "####" else _up_to_closing_brace
        if found := read(text[marker.end() :]).strip():
            return found
    return None


def _rest_of_line(text: str) -> str:
    """Markdown headings start with #### too, so "18 eggs a day" gives 18, but "2. Count the eggs" nothing."""
    line = text.strip().partition("\n")[0].strip("*_ ")
    if not _WORD.search(line):
        return line
    number = _NUMBER.match(line)
    return number.group() if number and line[number.end()] == " " else ""


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for index, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return text[:index]
    return ""


@lru_cache(maxsize=4096)
def _parse_expression(text: str) -> list[Any]:
    """Bare text such as `\\frac{1}{2}` is read as LaTeX; text with words around it is searched."""
    if number := _NUMBER.fullmatch(text.removesuffix(".")):
        # In LaTeX a comma could separate two values, and the e of 1e-05 is Euler's number.
        text = number[1] + format(Decimal(re.sub(r"[\\, {}]", "", number[2])), "f")
    return (_WORD.search(text) and _parse(text)) or _parse(f"\\boxed{{{text.strip('$')}}}")


def _parse(text: str) -> list[Any]:
    return parse(text, parsing_timeout=None)
