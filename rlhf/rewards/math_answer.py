"""The `math` reward: 1 if the response's final answer equals the reference's, otherwise 0.

One rule finds the final answer on both sides: the last \\boxed{...} or `#### ...` line, whichever comes
later. Without either, it is what math-verify reads from the text: a stated final answer, or else the
last expression. math-verify then compares values, so 1,250 and 1250.0 are equal, as are 1/2 and 0.5.
"""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

_MARKER = re.compile(r"\\boxed\s*\{|(?<!#)####(?!#)")
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{3,}(?![A-Za-z(])")
_NUMBER = re.compile(r"(-?)\\?\$?(-?(?:\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.\d+)?)\.?")

# Its own deadlines turn a slow check into a wrong answer. Ours leave the episode unscored.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def score(response: str, answer: Any) -> float:
    """A list of answers accepts any of them."""
    answers = [_as_text(one).strip() for one in (answer if isinstance(answer, list) else [answer])]
    references = [_parse_reference(one) for one in answers]
    if response.strip() in answers:  # math-verify finds no bare "(1,2)" in a text
        return 1.0
    marked = _marked_answer(response)
    given = _parse(response) if marked is None else _parse_expression(marked)
    return float(any(verify(reference, given, timeout_seconds=None) for reference in references))


def _as_text(answer: Any) -> str:
    # Python writes small floats as 1e-05, where LaTeX would read Euler's number.
    return format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer)


@lru_cache(maxsize=4096)
def _parse_reference(answer: str) -> list[Any]:
    reference = _parse_expression(_marked_answer(answer) or answer)
    if not reference:
        raise ValueError(f"the reference answer {answer[-80:]!r} holds no value to compare with")
    return reference


def _marked_answer(text: str) -> str | None:
    for marker in reversed(list(_MARKER.finditer(text))):
        rest = text[marker.end() :]
        if marker.group() != "####":
            found = _up_to_closing_brace(rest)
        else:
            found = rest.strip().partition("\n")[0].strip("*_ ")
            # Markdown headings start the same way, but a word follows.
            found = "" if _WORD.match(found) or re.match(r"\d+\.\s+\S", found) else found
        if found.strip():
            return found
    return None


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for index, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return text[:index]
    return ""


def _parse_expression(text: str) -> list[Any]:
    """Bare text such as `\\frac{1}{2}` is read as LaTeX; text with words around it is searched."""
    text = text.strip()
    if number := _NUMBER.fullmatch(text):
        text = "".join(number.groups()).replace(",", "").replace(" ", "")
    return (_WORD.search(text) and _parse(text)) or _parse(f"\\boxed{{{text.strip('$')}}}")


def _parse(text: str) -> list[Any]:
    return parse(text, parsing_timeout=None)
