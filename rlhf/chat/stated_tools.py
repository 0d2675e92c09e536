"""Puts tools, calls and results into plain messages, where a chat template would leave them out.

A message comes out the same whatever follows it, so that each turn extends the earlier tokens.
"""

import json
from contextlib import suppress
from itertools import groupby
from typing import Any

from rlhf.episode import Message
from rlhf.images import images_in

CALLS_IN_CONTENT = "calls_in_content"  # marks a message whose content has them as they were sampled
HERMES_EXAMPLE = '<tool_call>{"name": "TOOL", "arguments": {"PARAMETER": VALUE}}</tool_call>'


def with_tool_list(
    messages: list[Message], tools: list[Any], example: str, states_results: bool
) -> list[Message]:
    """Adds the tools' schemas, and an example of a call, to the system message."""
    schemas = "\n".join(_text(tool.get("function", tool)) for tool in tools)
    results = "\nIts result comes back in <tool_response> tags." * states_results
    return with_instructions(
        messages, f"You can use these tools:\n{schemas}\n\nTo call one, write:\n{example}{results}"
    )


def with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    """Adds a text to the system message, or makes one of it."""
    system, *others = messages if messages[0]["role"] == "system" else [{"role": "system"}, *messages]
    return [
        system | {"content": "\n\n".join(filter(None, [_text(system.get("content")), instructions]))},
        *others,
    ]


def results_as_text(messages: list[Message]) -> list[Message]:
    """Each run of tools' results becomes one message of the user's."""
    stated: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = list(run)
            blocks = [f"<tool_response>{_text(each.get('content'))}</tool_response>" for each in results]
            images = {"images": images_in(results)} if images_in(results) else {}
            stated.append({"role": "user", "content": "\n".join(blocks), **images})
        else:
            stated += run
    return stated


def without_system(messages: list[Message]) -> list[Message]:
    """Moves the system message into the first user message, for templates that have no system role."""
    match messages:
        case [{"role": "system", "content": system}, {"role": "user", "content": text} as first, *others]:
            return [first | {"content": f"{system}\n\n{text}"}, *others]
    return messages


def calls_as_text(message: Message) -> Message:
    """The message with its calls in its content, in the Hermes format."""
    if not message.get("tool_calls"):
        return message
    calls = [] if message.get(CALLS_IN_CONTENT) else message["tool_calls"]
    parts = [_text(message.get("content")), *map(_call_text, calls)]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**others, "content": "\n".join(filter(None, parts))}


def _call_text(call: dict[str, Any]) -> str:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return f"<tool_call>{_text({'name': function['name'], 'arguments': arguments})}</tool_call>"


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
