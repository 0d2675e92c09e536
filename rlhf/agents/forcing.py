"""Serves a question that demands a call, or JSON that fits a schema.

The start that all such replies share is written for the policy, as context. The rest is sampled freely, so
its probabilities are the policy's own and the gradient has no bias. If it then does not fit, the agent gets
the nearest reply that does. That repair is not trained on, and it is counted.
"""

import json
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jiter
import numpy as np
from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from rlhf.agents.turn import Question
from rlhf.chat import probes
from rlhf.chat.format import Reading
from rlhf.chat.stated_tools import with_instructions
from rlhf.data.chat import Renderer
from rlhf.episode import Message, Tokens

_MAX_DEPTH, _MAX_SIZE = 32, 1000
_UNUSABLE = (SchemaError, Unresolvable, RecursionError, LookupError, TypeError, AttributeError)


def with_schema_stated(messages: list[Message], question: Question) -> list[Message]:
    """The policy can only keep to a schema that it is shown. Raises ValueError for one that is none."""
    if question.json_schema is None:
        return messages
    try:
        Draft202012Validator.check_schema(question.json_schema)
    except SchemaError as error:
        raise ValueError(f"the JSON schema is not valid: {error.message:.200}") from None
    schema = json.dumps(question.json_schema, ensure_ascii=False)
    return with_instructions(messages, f"Give your answer as JSON alone, which fits this schema:\n{schema}")


def forced_opening(question: Question, renderer: Renderer, prompt: str) -> Tokens:
    """The tokens that every fitting reply begins with."""
    schema, turns = question.json_schema, []
    if question.must_call:
        for name, parameters in _demanded(question).items():
            ways: list[Any] = [{"a": 0}, {"z": 0}] + [{}] * (not parameters.get("required"))
            turns += [probes.reply("", probes.call(name, arguments)) for arguments in ways]
    elif schema is not None and schema.get("type") == "object" and not question.tools:
        turns = [
            probes.reply(text) for text in ['{"a": 0}', '{"z": 0}'] + ["{}"] * (not schema.get("required"))
        ]
    if not turns:
        return np.zeros(0, np.int32)
    rows = renderer.encode([renderer.format.spoken(turn, prompt) for turn in turns], opening=False)
    alike = np.stack([row[: min(map(len, rows))] for row in rows])
    return rows[0][: (alike == alike[0]).all(0).argmin()]


def fitted(reading: Reading, question: Question) -> tuple[Reading, bool]:
    """A reply that meets the question's demand, and whether this one had to be repaired for that."""
    try:
        if question.must_call:
            demanded = _demanded(question)
            calls = [each for each in reading.calls if each[0] in demanded] or [
                _meant_call(reading, demanded)
            ]
            calls = [(name, _Schema(demanded[name]).fit(arguments)) for name, arguments in calls]
            if calls != reading.calls:
                return replace(reading, text="", answer="", calls=calls), True
        elif question.json_schema is not None and not reading.calls:
            schema = _Schema(question.json_schema)
            with suppress(ValueError):
                if schema.accepts(jiter.from_json(reading.answer.encode(), allow_inf_nan=False)):
                    return reading, False
            text = json.dumps(schema.fit(_leading_json(reading.answer)), ensure_ascii=False)
            return replace(reading, text=text, answer=text), True
    except _UNUSABLE as error:
        raise ValueError(f"the JSON schema cannot be used ({error!r:.200}). Make it simpler") from None
    return reading, False


def _demanded(question: Question) -> dict[str, dict[str, Any]]:
    functions = [tool.get("function", tool) for tool in question.tools]
    return {
        e["name"]: {"type": "object", **(e.get("parameters") or {})}
        for e in functions
        if e["name"] in question.must_call
    }


def _meant_call(reading: Reading, demanded: dict[str, Any]) -> tuple[str, Any]:
    named = [name for name in demanded if name in reading.answer]
    name = max(named, key=len) if named else next(iter(demanded))
    return name, _leading_json(reading.answer.partition(name)[2])


def _leading_json(text: str) -> Any:
    """As much as can be read from the first bracket on."""
    start = min((text.index(bracket) for bracket in "{[" if bracket in text), default=0)
    with suppress(ValueError):
        return jiter.from_json(text[start:].encode(), partial_mode="trailing-strings", allow_inf_nan=False)
    return None


class _Schema:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._validator = Draft202012Validator(root, registry=Registry())  # so no address is fetched

    def accepts(self, value: Any, part: Any = None) -> bool:
        return self._validator.evolve(schema=self._root if part is None else part).is_valid(value)

    def fit(self, value: Any, part: Any = None, depth: int = 0) -> Any:
        """Keeps what fits, and puts the plainest value that the schema allows in the place of the rest."""
        part = self._root if part is None else part
        if self.accepts(value, part) or not isinstance(part, dict) or depth > _MAX_DEPTH:
            return value
        if "$ref" in part:
            target = self._root
            for key in part["$ref"].split("/")[1:]:
                target = target[key]
            return self.fit(value, target, depth + 1)
        if stated := [part[key] for key in ("const", "default") if key in part] + part.get("enum", []):
            return stated[0]
        if options := part.get("anyOf") or part.get("oneOf") or part.get("allOf"):
            return self.fit(value, options[0], depth + 1)
        kind = part.get("type", "object")
        match kind[0] if isinstance(kind, list) else kind:
            case "object":
                given, known = value if isinstance(value, dict) else {}, part.get("properties", {})
                keys = dict.fromkeys([*(key for key in given if key in known), *part.get("required", ())])
                return {key: self.fit(given.get(key), known.get(key, True), depth + 1) for key in keys}
            case "array":
                items = (value if isinstance(value, list) else [])[: part.get("maxItems")]
                items += [None] * min(part.get("minItems", 0) - len(items), _MAX_SIZE)
                return [self.fit(each, part.get("items", True), depth + 1) for each in items]
            case "string":
                text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
                return text[: part.get("maxLength")].ljust(min(part.get("minLength", 0), _MAX_SIZE))
            case "integer" | "number":
                low: Any = part.get("minimum", part.get("exclusiveMinimum", -1))
                high: Any = part.get("maximum", part.get("exclusiveMaximum", 1))
                near = [0, low, high, math.floor(low) + 1, math.ceil(high) - 1, (low + high) / 2]
                return next((each for each in near if self.accepts(each, part)), 0)
        return False if self.accepts(False, part) else None
