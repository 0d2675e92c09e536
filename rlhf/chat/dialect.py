"""The form in which a template takes messages. Ours have `reasoning_content`, and parsed `arguments`."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from rlhf.chat.probes import (
    ASKED,
    CALL_ID,
    FIRST,
    KEY_A,
    RESULT,
    SAID,
    SECOND,
    TEXT,
    THOUGHT,
    Render,
    after_question,
    call,
    reply,
    result,
    tool,
)
from rlhf.episode import Message

REASONING = "reasoning_content"
_REASONING_KEYS = (REASONING, "thinking", "reasoning")


@dataclass(frozen=True)
class Dialect:
    """What a template can write, and what it has to be given for that."""

    lists_tools: bool
    writes_calls: bool
    arguments_as_text: bool
    one_call_a_turn: bool
    names_tools_by_id: bool  # it writes a call's id, and no name
    reasoning_key: str | None
    one_text_beside_calls: bool  # it refuses a call with both reasoning and content
    drops_text_beside_calls: bool  # or puts it after their results, where it would end the turn

    @classmethod
    def learn(cls, render: Render) -> Self:
        """Tries the template on made-up messages."""

        def shows(word: str, turn: Message) -> bool:
            return word in after_question(render, turn)

        lists_tools = False
        with suppress(ValueError):
            lists_tools = FIRST in render([ASKED], [tool(FIRST)], True)
        as_text = not shows(TEXT, reply("", call(FIRST, {KEY_A: TEXT})))
        first = call(FIRST, json.dumps({KEY_A: TEXT}) if as_text else {KEY_A: TEXT})
        second = call(SECOND, first["function"]["arguments"], "zqid00002")
        writes_calls = shows(TEXT, reply("", first))
        kinds = reply(SAID), reply("", first)
        key = next((k for k in _REASONING_KEYS if any(shows(THOUGHT, e | {k: THOUGHT}) for e in kinds)), None)
        answered = after_question(render, reply(SAID, first), result(first))
        return cls(
            lists_tools=lists_tools,
            writes_calls=writes_calls,
            arguments_as_text=as_text,
            one_call_a_turn=after_question(render, reply("", first, second)).count(TEXT) < 2,
            names_tools_by_id=shows(CALL_ID, reply("", first)) and not shows(FIRST, reply("", first)),
            reasoning_key=key,
            one_text_beside_calls=key is not None and not shows(TEXT, reply(SAID, first, **{key: THOUGHT})),
            drops_text_beside_calls=writes_calls and SAID not in answered.partition(RESULT)[0],
        )

    def translate(self, messages: list[Message]) -> list[Message]:
        """The conversation as the template takes it. Raises ValueError for a call that it cannot be given."""
        translated: list[Message] = []
        waiting: list[tuple[Any, dict[str, Any]]] = []  # the latest calls, each after its id as it was given
        count = 0
        for message in messages:
            if message["role"] == "assistant":
                given = message.get("tool_calls") or []
                calls = [self._call(each, count + n) for n, each in enumerate(given)]
                waiting = [(old.get("id"), new) for old, new in zip(given, calls, strict=True)]
                count += len(calls)
                message = self._turn(message, calls)
            elif message["role"] == "tool" and waiting:
                index = next((n for n, e in enumerate(waiting) if e[0] == message.get("tool_call_id")), 0)
                _, made = waiting.pop(index)
                message = {"name": made["function"]["name"], **message, "tool_call_id": made["id"]}
            translated.append(message)
        if count and self.writes_calls and self.one_call_a_turn:
            return _one_call_a_turn(translated)
        return translated

    def _turn(self, message: Message, calls: list[dict[str, Any]]) -> Message:
        turn = message | {"content": message.get("content") or ""} | ({"tool_calls": calls} if calls else {})
        if calls and self.drops_text_beside_calls:
            turn["content"] = ""
        if self.reasoning_key and (reasoning := reasoning_of(message)):
            if calls and self.one_text_beside_calls:
                reasoning, turn["content"] = f"{reasoning}\n\n{turn['content']}".strip(), ""
            turn[self.reasoning_key] = reasoning
        return turn

    def _call(self, given: dict[str, Any], number: int) -> dict[str, Any]:
        function = given.get("function", given)
        name, arguments = function.get("name"), function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError(
                f"a tool call needs a 'name' and a JSON object of 'arguments', unlike {given!r:.80}"
            )
        # Kimi reads the tool's name from the id. Mistral takes only nine letters and digits.
        call_id = (
            f"functions.{name}:{number}" if self.names_tools_by_id else given.get("id") or f"call{number:05d}"
        )
        return call(
            name, json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments, call_id
        )


def reasoning_of(message: Message) -> str:
    """A message's reasoning, under whichever of the usual keys."""
    return next(
        (message[key] for key in _REASONING_KEYS if message.get(key) and isinstance(message[key], str)), ""
    )


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each further call becomes a turn of its own, just before its result."""
    spread: list[Message] = []
    later: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool":
            own = [each for each in later if each["id"] == message.get("tool_call_id")][:1]
            spread += [reply("", later.pop(later.index(each))) for each in own]
        elif later:
            break
        elif calls := message.get("tool_calls"):
            message, later = message | {"tool_calls": calls[:1]}, calls[1:]
        spread.append(message)
    if later:
        raise ValueError("it writes only one call in a turn. Give each call a turn of its own")
    return spread
