"""Puts tools into plain messages, in the Hermes format, for a chat template that knows nothing of them."""

import json
from contextlib import suppress
from itertools import groupby
from typing import Any

from rlhf.episode import Message
from rlhf.images import images_in

_INSTRUCTIONS = """You can use these tools:
{tools}

To call one, write:
<tool_call>{{"name": "TOOL", "arguments": {{"PARAMETER": VALUE}}}}</tool_call>
Its result comes back in <tool_response> tags."""


def in_stated_format(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """A message comes out the same whatever follows it, so that each turn extends the earlier tokens."""
    stated: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.get("role") == "tool"):
        if are_results:
            results = list(run)
            blocks = [f"<tool_response>{_text(each.get('content'))}</tool_response>" for each in results]
            images = {"images": images_in(results)} if images_in(results) else {}
            stated.append({"role": "user", "content": "\n".join(blocks), **images})
        else:
            stated += map(_with_calls_as_text, run)
    if not tools:
        return stated
    instructions = _INSTRUCTIONS.format(tools="\n".join(_text(tool.get("function", tool)) for tool in tools))
    system = stated.pop(0) if stated and stated[0].get("role") == "system" else {"role": "system"}
    content = "\n\n".join(filter(None, [_text(system.get("content")), instructions]))
    return [{**system, "content": content}, *stated]


def without_system(messages: list[Message]) -> list[Message]:
    """Moves the system message into the first user message, for templates that have no system role."""
    match messages:
        case [{"role": "system", "content": system}, {"role": "user", "content": text} as first, *others]:
            return [first | {"content": f"{system}\n\n{text}"}, *others]
    return messages


def _with_calls_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    parts = [_text(message.get("content")), *map(_call_text, message["tool_calls"])]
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
