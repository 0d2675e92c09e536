"""Made-up conversations, whose words are found again in what a template makes of them."""

import os
import re
from collections.abc import Callable
from typing import Any

from rlhf.episode import Message

Render = Callable[[list[Message], list[Any], bool], str]  # messages, tools, awaits a reply. Raises ValueError

QUESTION, THOUGHT, SAID, RESULT, NEXT = "ZqQuestion", "ZqThought", "ZqSaid", "ZqResult", "ZqNext"
FIRST, SECOND, CALL_ID = "zq_first", "zq_second", "zqid00001"
KEY_A, KEY_B, TEXT, NUMBER = "zq_a", "zq_b", "ZqText", 7654321
WORDS = re.compile(rf"Zq[A-Z][a-z]+|zq_[a-z]+|zqid\d+|{NUMBER}")
ASKED: Message = {"role": "user", "content": QUESTION}
FOLLOW_UP: Message = {"role": "user", "content": NEXT}


def tool(name: str, **types: Any) -> dict[str, Any]:
    """The schema of a tool whose parameters have those JSON types."""
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


def call(name: str, arguments: Any, call_id: str = CALL_ID) -> dict[str, Any]:
    """An entry of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def reply(content: str = "", *calls: dict[str, Any], **others: str) -> Message:
    """The assistant's message."""
    return {
        "role": "assistant",
        "content": content,
        **({"tool_calls": list(calls)} if calls else {}),
        **others,
    }


def result(of_call: dict[str, Any]) -> Message:
    """The message that answers a call."""
    return {
        "role": "tool",
        "name": of_call["function"]["name"],
        "tool_call_id": of_call["id"],
        "content": RESULT,
    }


def after_question(render: Render, *turns: Message, awaits_reply: bool = False) -> str:
    """What the template writes after the question, or nothing if it refuses these turns."""
    try:
        return render([ASKED, *turns], [], awaits_reply).rpartition(QUESTION)[2]
    except ValueError:
        return ""


def shared_opening(*texts: str) -> str:
    """What the texts begin with, up to a whole tag, since <think> and </think> begin alike."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
    return shared if shared in texts else re.sub(r"<[^<>\n]{0,60}\Z", "", shared)
