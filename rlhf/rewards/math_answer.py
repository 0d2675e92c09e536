"""The `math` reward: 1 if the response's final answer equals the reference's, otherwise 0.

math-verify reads and compares the values, so 1,250 and 1250.0 are equal, as are 1/2 and 0.5. What is here
covers the cases in which it would accept a wrong answer: lists, words, times of day and tiny numbers.
"""

import cmath
import logging
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, NoReturn

from math_verify import parse, verify

from rlhf.rewards.failures import RewardFailure
from rlhf.rewards.final_answer import FinalAnswer, final_answer

CPU_SECONDS = 3  # for one reply; time on the clock would turn a busy machine into wrong answers

_NUMBER = re.compile(r"-?(?:\d{1,3}(?:(?:\\?,| |\{,\})\d{3}(?!\d))+|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,2}\b)?")
_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm(?=\{[^{}]{2}))\{([^{}]*)\}")
_UNIT = re.compile(  # in a text command, or as plain words
    r"(?<=[\d}a-z)])(?:(?:[\s~/]|\\[ ,;])*+\\(?:text\w*|mbox|mathrm)(?!\{[ie]\})\{(?:\^\d|[^{}\d])*+\}"
    r"(?:\^\{?-?\d\}?)?)++\.?$|(?<=[\d}$)!π])(?: [A-Za-z]{3,})(?: [A-Za-z]+)*+\.?$"
)
_ORDINAL = re.compile(r"\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?")
_WORD = re.compile(r"(?<![\\\w{])(?:[A-Za-z]{3,}(?![A-Za-z(])|(?i:is|it|so|we|to|of|at|be)\s)")
_WORDS = re.compile(r"[A-Za-z][A-Za-z ]*[A-Za-z]")
_AND = re.compile(r"[\s$,(]++(?:and|or)[\s$]++|(?<=\d)(?:\s*+\\q?quad|\s\|)\s*+(?=\d)")
_HEDGE = re.compile(r"(?i)\b(or|either|maybe|perhaps|possibly|alternatively|could|might)\b")
_NOT_A_VALUE = re.compile(r"(?i)\b(not|than|least|most)\W+\d")
_LIST_GAP = re.compile(r"[\s,;|$*()-]*(?:and[\s$*]*)?")
_VALUE_THEN_CONTEXT = re.compile(
    r"\S+ (?:[A-Za-z]+ )+(?:in|for|per|from|of|after|over) "
)  # 2 eggs in 18 days
_TIME = re.compile(r"(?i)(?<![\d:])0?(\d{1,2}:[0-5]\d(?::[0-5]\d)?)(?![\d:])\W*+(?:([ap])\.?m\b)?")
_TINY = 1e-3  # math-verify rounds to 6 decimals, which leaves too few digits below this

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own deadlines are off


def score(response: str, answer: Any) -> float:
    """1 if the reply's final answer equals the row's answer, or any in a list of them, and otherwise 0."""
    references = [_reference(str(one)) for one in (answer if isinstance(answer, list) else [answer])]
    with suppress(_TooSlow), _cpu_limit():
        given = final_answer(response)
        readings = [given, *([FinalAnswer(given.with_other_boxes)] if given.with_other_boxes else [])]
        return float(any(_matches(each, *reference) for each in readings for reference in references))
    return 0.0


@lru_cache(maxsize=4096)
def _reference(text: str) -> tuple[str, list[Any]]:
    found = final_answer(text)
    if not any(map(str.isalnum, stated := found.with_other_boxes or found.text)):
        raise RewardFailure(f"found no value to compare with in the reference answer {text[-80:]!r}")
    return _plain(stated), _values(FinalAnswer(stated, found.is_marked)) or _parse(stated)


def _matches(given: FinalAnswer, reference: str, expected: list[Any]) -> bool:
    if (stated := _plain(given.text)) == reference:
        return True
    if _WORDS.fullmatch(reference):  # as a product of symbols, "on" would equal "no"
        return stated.lower() == reference.lower()
    if ":" in stated and (time := _TIME.fullmatch(reference)):  # as a ratio, 2:15 would equal 4:30
        times = _TIME.findall(stated.lower())
        halves = {half for _, half in times} | {(time[2] or "").lower()}
        return {each for each, _ in times} == {time[1]} and len(halves - {""}) < 2
    values = _values(given)
    return bool(verify(expected, values, timeout_seconds=None)) and not _differ_though_tiny(expected, values)


def _values(answer: FinalAnswer) -> list[Any]:
    """What math-verify reads. Of several candidates it would take one, so they become a set, or nothing."""
    text = _plain(answer.text if _HEDGE.search(answer.text) else _UNIT.sub("", answer.text))
    if number := _NUMBER.fullmatch(text.replace("\\$", "").replace("$", "")):
        # In LaTeX a comma could separate two values, and the e of 1e-05 is Euler's number.
        return _parse(f"${Decimal(re.sub('[^-+.0-9eE]', '', number[0])):f}$")
    listed = _AND.sub(", ", text)
    if re.fullmatch(r"[\d\s.,-]+", listed):  # LaTeX would add or multiply numbers that stand side by side
        listed = re.sub(r"(?<=\d)\s+(?=\d)", ", ", listed)
    if not _WORD.search(listed) and (answer.is_marked or "\n" not in text):
        values = parse(f"\\boxed{{{listed}}}", extraction_mode="first_match", parsing_timeout=None)
        if not all(isinstance(each, str) for each in values):  # it gives back the text that it cannot read
            return values
    if _is_undecided(_plain(answer.text).replace("\\quad", " "), answer.is_marked):
        return []
    text = next((line for line in reversed(text.splitlines()) if re.search(r"\d|\\[a-z]|\$", line)), text)
    if not re.search(r"\\[(\[]|\$[^$]*\\[^$]*\$", text):  # math-verify finds LaTeX only between delimiters
        text = re.sub(r"(?<!\S)\S*?\\[a-z]+\S*?(?=[.,]?(?!\S))", r"$\g<0>$", text.replace("$", ""))
    return _parse(f"The final answer is {text}" if answer.is_marked else text)


def _is_undecided(prose: str, is_marked: bool) -> bool:
    """A marked answer must hold one value. Working holds many, so there only the last two are looked at."""
    if is_marked:
        result = prose.strip() if _AND.search(prose) else prose.rpartition("=")[2].strip()
        values = {each for each in re.sub(r"\$[^$]*\\[^$]*\$", "0", result).split() if re.search(r"\d", each)}
        is_clear = len(values) < 2 or (result[0] in "-$0123456789" and _VALUE_THEN_CONTEXT.match(result))
        return not is_clear or bool(_NOT_A_VALUE.search(result) or (len(values) > 1 and _HEDGE.search(prose)))
    *_, first, last = None, None, *_NUMBER.finditer(prose)
    if first is None or last is None or first[0] == last[0]:
        return False
    gap, unit = prose[first.end() : last.start()], re.match(r" [A-Za-z]{3}", prose[last.end() :])
    is_operand = prose[: first.start()].rstrip().endswith(tuple("+*/"))
    repeats_unit = unit and gap.startswith(unit[0]) and re.fullmatch(r" \w+(,| and) ", gap)
    return bool(_HEDGE.search(gap) or repeats_unit or (_LIST_GAP.fullmatch(gap) and not is_operand))


def _plain(text: str) -> str:
    text = re.sub(r"√\s*(\d+)", r"\\sqrt{\1}", _ORDINAL.sub("", text)).replace("π", "\\pi ")
    text = _TEXT.sub(r" \1 ", text).replace("\\!", "").replace(" : ", ":")
    return text.strip().removesuffix(".").strip("$* ").strip()


def _parse(text: str) -> list[Any]:
    return parse(text, parsing_timeout=None)


def _differ_though_tiny(expected: list[Any], given: list[Any]) -> bool:
    with suppress(TypeError, ValueError, OverflowError, AttributeError):  # they need not be numbers
        a, b = (complex(getattr(side[0], "rhs", side[0]).doit()) for side in (expected, given))
        return max(abs(a), abs(b)) < _TINY and not cmath.isclose(a, b, rel_tol=_TINY)
    return False


class _TooSlow(BaseException):
    """Not an Exception, which math-verify would catch."""


@contextmanager
def _cpu_limit() -> Iterator[None]:
    def give_up(*_: object) -> NoReturn:
        raise _TooSlow

    previous = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
