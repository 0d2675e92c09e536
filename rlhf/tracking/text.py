"""Makes text from data, models and users' code safe to put on a terminal or a page."""

import json
import re
from typing import Any

from rlhf.masking import masked

# Control characters would move the cursor or recolour the screen; bidirectional marks reorder the line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Masks secrets, and escapes the characters that a terminal would act on."""
    return _UNSAFE.sub(lambda match: match.group().encode("unicode_escape").decode(), masked(text))


def shortened(text: str, length: int) -> str:
    """At most about `length` characters, with the start and the end."""
    if len(text := masked(text)) > length:
        text = f"{text[: length // 2]} ... {text[-length // 2 :]}"
    return printable(text)


def excerpt(text: str, length: int) -> str:
    """Shortens a text and puts it on one line."""
    return shortened(text, length).replace("\n", "\\n")


def reply_start(messages: list[dict[str, Any]], turns: int) -> int:
    """Where the policy's first turn stands. A prompt may hold replies too, so they count from the end."""
    replies = [index for index, each in enumerate(messages) if each.get("role") == "assistant"]
    own = replies[-max(turns, 1) :]
    return own[0] if own else len(messages)


def conversation(messages: list[dict[str, Any]]) -> str:
    """A paragraph for each message. A single one goes without its role."""
    paragraphs = []
    for message in messages:
        calls = json.dumps(message["tool_calls"], default=str) if message.get("tool_calls") else ""
        role = f"{message.get('role')}: " if len(messages) > 1 else ""
        paragraphs.append(f"{role}{message.get('content') or ''}{calls}")
    return "\n\n".join(paragraphs)
