"""Serves a question that demands a call, or JSON that fits a schema.

The start that all such replies share is written for the policy, as context. The rest is sampled freely, so
its probabilities are the policy's own and the gradient has no bias. If it then does not fit, the agent gets
the nearest reply that does. That repair is not trained on, and it is counted.
"""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jiter
import numpy as np

from rlhf.agents.turn import Question
from rlhf.chat import probes
from rlhf.chat.format import Reading
from rlhf.chat.stated_tools import with_instructions
from rlhf.data.chat import Renderer
from rlhf.episode import Message, Tokens


def with_schema_stated(messages: list[Message], question: Question) -> list[Message]:
    """Adds the question's JSON schema to the system message, so that the policy can keep to it."""
    if question.json_schema is None:
        return messages
    schema = json.dumps(question.json_schema, ensure_ascii=False)
    return with_instructions(messages, f"Give your answer as JSON alone, which fits this schema:\n{schema}")


def forced_opening(question: Question, renderer: Renderer, prompt: str) -> Tokens:
    """The tokens that every fitting reply begins with."""
    schema = question.json_schema
    turns: list[Message] = []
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
    if not question.must_call and question.json_schema is None:
        return reading, False
    # Imported late, since a host that only trains need not have jsonschema.
    from rlhf.agents.schemas import UNUSABLE, JsonSchema

    try:
        if question.must_call:
            demanded = _demanded(question)
            calls = [each for each in reading.calls if each[0] in demanded] or [
                _meant_call(reading, demanded)
            ]
            calls = [(name, JsonSchema(demanded[name]).fit(arguments)) for name, arguments in calls]
            if calls != reading.calls:
                return replace(reading, text="", answer="", calls=calls), True
        elif question.json_schema is not None and not reading.calls:
            schema = JsonSchema(question.json_schema)
            with suppress(ValueError):
                if schema.accepts(jiter.from_json(reading.answer.encode(), allow_inf_nan=False)):
                    return reading, False
            text = json.dumps(schema.fit(_leading_json(reading.answer)), ensure_ascii=False)
            return replace(reading, text=text, answer=text), True
    except UNUSABLE as error:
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
