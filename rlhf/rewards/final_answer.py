"""Finds the part of a reply, or of a worked solution, that states its final answer."""

import re
from dataclasses import dataclass

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BETWEEN_BOXES = re.compile(r"(?:\\text|\\q?quad|and|or|[a-z](?:_\{?\w\}?)? ?=|[\s$,;\\(){}]){0,30}")
# Markdown headings start with #### too: "18 eggs a day" is an answer, and "2. Count the eggs" is none.
_HASHES = re.compile(
    r"(?<!#)####(?!#)[ \t]*+\n?(?![ \t*]*(?:\d+[.):]\** +\S|[A-Za-z][A-Za-z-]{2,}\d*:? |[A-Z][.)] +\w))(.+)"
)
_LAST_HASHES = re.compile(r"(?<!#)#### *-?[\d,.]*\d\s*\Z")
_ANNOUNCED = re.compile(
    r"(?im)\banswer[*_]*(?: is\b:?|:)[*_]*+(?:\s++(?=.*\s*\Z)|[ \t]*+)"  # a later line only if it is the last
    r"((?:.|\n(?=or\b))+?)(?:\.\s(?!or\b|maybe|perhaps)|,? (?:because|since|which)\b|$(?!\nor\b))"
)


@dataclass(frozen=True)
class FinalAnswer:
    """The text of a reply that states its result."""

    text: str
    is_marked: bool = True  # otherwise it is all that is left of the reply
    with_other_boxes: str | None = None  # where boxes stand side by side, all of them as a list


def final_answer(text: str) -> FinalAnswer:
    """Finds the final answer. The last box counts. Other answers that differ become a list, which fails."""
    if re.search(r"\w", conclusion := text.rpartition("</think>")[2]):
        text = conclusion
    tagged = _TAGGED.findall(text)
    if tagged and not _BOX.search(text, text.lower().rindex("</answer>")):
        inside = final_answer(tagged[-1])
        if _BOX.search(tagged[-1]):
            return inside
        if stated := [each for each in tagged if re.search(r"\w", each)]:
            return _listed([final_answer(each).text for each in stated])
    if (boxes := _last_boxes(text)) and not _LAST_HASHES.search(text):
        return FinalAnswer(boxes[-1], with_other_boxes=_listed(boxes).text if boxes[1:] else None)
    for marker in (_HASHES, _ANNOUNCED):
        if found := marker.findall(text):
            with_values = [each for each in found if re.search(r"\d", each)]
            # "The answer is a multiple of 5" describes it, and gives no candidate.
            with_values = [each for each in with_values if not re.match("[a-z]+ [a-z]", each)] or with_values
            if with_values or (
                len(found[-1].split()) <= 3 and not re.search(r"\d", text.rpartition(found[-1])[2])
            ):
                return _listed(with_values or found[-1:])
    return FinalAnswer(text.strip(), is_marked=False)


def _listed(answers: list[str]) -> FinalAnswer:
    return FinalAnswer(" and ".join(dict.fromkeys(each.strip().strip("*_ ").rstrip(".") for each in answers)))


def _last_boxes(text: str) -> list[str]:
    """The contents of the last box, after those of the boxes just before it in the same sentence."""
    found, limit = list[str](), len(text)
    for box in reversed(list(_BOX.finditer(text))):
        end = _closing_brace(text, box.end(), limit)
        if found and (end is None or not _BETWEEN_BOXES.fullmatch(text, end + 1, limit)):
            break
        if end is not None and (content := text[box.end() : end].strip()):
            found.insert(0, content)
        limit = box.start()
    return found


def _closing_brace(text: str, start: int, limit: int) -> int | None:
    depth = 1
    for index in range(start, limit):
        if (depth := depth + {"{": 1, "}": -1}.get(text[index], 0)) == 0:
            return index
    return None
