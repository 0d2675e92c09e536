"""Reads tool calls in whatever format a template writes them. The grammar is read off two made-up turns:

    lead NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing

ARGUMENTS are a literal in brackets, as in {"a": 1}, {a:1} and (a=1), or a run of keys and values in tags.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from rlhf.chat.common_calls import JSON, UNREADABLE, Found, Parameters, not_json, python_value, typed
from rlhf.chat.probes import FIRST, KEY_A, KEY_B, NUMBER, SECOND, TEXT

_NAME = r"[\w.-]++"
_CLOSERS = {"{": "}", "(": ")"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_UNCLOSED = "The arguments of the tool call are not closed."


@dataclass(frozen=True)
class _Literal:
    """JSON, or a form of it with bare keys, Python's values or quotes of its own."""

    bracket: str
    quote: str

    def read(self, text: str, start: int, _: dict[str, Any]) -> tuple[Any, int]:
        if self.bracket == "{" and not self.quote:
            return JSON.raw_decode(text, start)
        quote = re.escape(self.quote) or "(?!)"
        token = rf"""(?s){quote}(?P<own>.*?){quote}|(?P<quoted>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
        token += r"|(?P<key>[\w.-]++)\s*+[:=]|\w++|."
        depth, as_json = 0, []
        for found in re.compile(token).finditer(text, start):
            word = {"(": "{", ")": "}", **_CONSTANTS}.get(found[0], found[0])
            depth += (word in "{[") - (word in "}]")
            if word in "\"'" or (
                found["own"] is None and self.quote and text.startswith(self.quote, found.start())
            ):
                break
            if found["quoted"]:
                word = word if word[0] == '"' else json.dumps(python_value(word.replace("\n", "\\n")))
            elif found["own"] is not None or found["key"]:
                word = f"{json.dumps(found['key'])}:" if found["key"] else json.dumps(found["own"])
            as_json.append(word)
            if not depth:
                return JSON.decode("".join(as_json)), found.end()
        raise EOFError


@dataclass(frozen=True)
class _Tags:
    """Keys and values in tags. Unless the tag says so, only the tool's schema tells 7 from "7"."""

    key: re.Pattern[str]
    closer: str
    padding: str
    states_types: bool

    def read(self, text: str, start: int, schemas: dict[str, Any]) -> tuple[Any, int]:
        arguments = {}
        while found := self.key.match(text, start):
            if (end := text.find(self.closer, found.end())) < 0:
                raise EOFError
            key, value = found["key"].strip(), text[found.end() : end]
            value = value.removeprefix(self.padding).removesuffix(self.padding)
            stated = {"type": "string"} if found["text"] else {}
            arguments[key] = typed(value, stated if self.states_types else schemas.get(key))
            start = end + len(self.closer)
        return arguments, start


@dataclass(frozen=True)
class CallGrammar:
    """How one family writes its calls."""

    first: re.Pattern[str]  # up to the arguments, as is `following`
    following: re.Pattern[str]
    arguments: _Literal | _Tags
    closing: re.Pattern[str]

    @classmethod
    def learn(cls, one: str, two: str, marker: re.Pattern[str]) -> Self | None:
        """`one` calls FIRST with TEXT and NUMBER. `two` calls FIRST and SECOND with TEXT, or is empty."""
        parts = re.fullmatch(f"(?s)(.*?){FIRST}(.*?){KEY_A}(.*?){TEXT}(.*?){KEY_B}(.*?){NUMBER}(.*)", one)
        if not parts:
            return None
        lead, middle, before_text, between, before_number, closing = parts.groups()
        arguments: _Literal | _Tags
        if bracket := re.search(r"""([{(])\s*["']?\Z""", middle):
            middle, end = middle[: bracket.start()], _CLOSERS[bracket[1]]
            arguments = _Literal(bracket[1], "".join(marker.findall(before_text)))
            up_to_arguments = rf"{_middle(middle, marker)}\s*+(?={re.escape(bracket[1])})"
        elif "<" in middle:
            middle, opener = middle[: middle.rindex("<")], middle[middle.rindex("<") :]
            end = between.removesuffix(opener).strip()
            padding = before_text[len(before_text.rstrip()) :]
            kinds = f"(?P<text>{_loose(before_text)})|{_loose(before_number)}"
            key = rf'{_loose(opener)}(?P<key>[^<>"\n]++)(?:{kinds})'
            arguments = _Tags(re.compile(key), end, padding, states_types=before_text != before_number)
            up_to_arguments = _loose(middle)
        else:
            return None
        name = f"(?P<name>{_NAME}){up_to_arguments}"
        head = rf"\s*+{name}"
        first = _loose(lead).removeprefix(r"\s*+") + head if lead.strip() else rf"(?<![\w.-]){name}"
        separator = two.partition(TEXT)[2].partition(SECOND)[0].partition(end)[2]
        return cls(
            re.compile(first),
            re.compile(_loose(separator) + head if two else "(?!)"),
            arguments,
            re.compile(_loose(closing.partition(end)[2])),
        )

    def find(self, text: str, known: Parameters) -> list[tuple[int, int, Found]]:
        """The spans of the text that hold calls, each with its calls. One that cannot be read is the last."""
        spans: list[tuple[int, int, Found]] = []
        position = 0
        while head := self.first.search(text, position):
            start, found = head.start(), Found()
            try:
                while head:
                    values, position = self.arguments.read(text, head.end(), known.get(head["name"], {}))
                    found.append((head["name"], values))
                    head = self.following.match(text, position)
            except (EOFError, *UNREADABLE) as error:
                return [
                    *spans,
                    (start, len(text), [_UNCLOSED if type(error) is EOFError else not_json(error)]),
                ]
            if not (closing := self.closing.match(text, position)):
                return [*spans, (start, len(text), ["The tool call does not end as it should."])]
            spans.append((start, position := closing.end(), found))
        return spans


def _loose(written: str) -> str:
    """Matches the text with any white space around its words, and any name in the place of FIRST."""
    words = re.findall(r'[{},]|(?<="):|[^\s{},]+?(?=[\s{},]|(?<="):|\Z)', written)
    return "".join(rf"\s*+{re.escape(word)}" for word in words).replace(FIRST, _NAME)


def _middle(written: str, marker: re.Pattern[str]) -> str:
    """Only its last marker counts, since gpt-oss orders a call's header otherwise than its template does."""
    markers = marker.findall(written)
    if markers and written.rstrip().endswith(markers[-1]):
        return rf"[^{{]{{0,80}}?{re.escape(markers[-1])}"
    return _loose(written)
