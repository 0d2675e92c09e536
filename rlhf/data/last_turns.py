"""A prompt that ends with the assistant is either the start of a reply, or a finished conversation."""

import re
from typing import Any

from rlhf.data.columns import Table
from rlhf.episode import Message

_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_PREFILL_MARKS = ("prefix", "partial")  # as in chat APIs
_BROKEN_OFF = re.compile(r"(?s).*(\S\s+[^\W\d]+|[,:=({\[]|<\w+>|```\w+)\s*")


def are_prefills(table: Table, column: str | None, endings: list[tuple[Message, Any]]) -> bool:
    """Whether the assistant's last turns in a file are prefills. `endings` has each with its answer."""
    if table.settings.last_turn is not None:
        return table.settings.last_turn == "continue"
    if any(turn.get(mark) is True for turn, _ in endings for mark in _PREFILL_MARKS):
        return True
    if str(column).lower() in _CONVERSATION_COLUMNS or any(turn.get("tool_calls") for turn, _ in endings):
        return False
    texts = [(turn["content"], answer) for turn, answer in endings]
    if all(answer is None for _, answer in texts):
        return all(_BROKEN_OFF.fullmatch(text[-200:]) for text, _ in texts)
    return not mostly_finished(texts)


def mostly_finished(texts: list[tuple[str, Any]]) -> bool:
    """Whether at least half of these turns already give the answer that stands beside them."""
    return 2 * sum(_gives(text.strip(), str(answer).strip()) for text, answer in texts) >= len(texts)


def _gives(text: str, answer: str) -> bool:
    """It ends in the answer, or has it in a whole sentence or a box."""
    following = "" if text.endswith((".", "!")) else r"\W*\Z"
    found = re.search(rf"(?<![\w.]){re.escape(answer[:80])}(?!\w)" + following * (len(answer) <= 80), text)
    return bool(found or text == answer or re.search(r"\\boxed\{[^}]", text))


def describe_last_turns(name: str, count: int, continued: bool) -> str:
    """The note that tells the user what was made of prompts that end with the assistant."""
    fate = "which the reply continues" if continued else "which is left out of the prompt"
    other = "answer takes it for a finished reply" if continued else "continue has the reply continue it"
    return f"{name}: {count} prompts end with the assistant's turn, {fate}; data.last_turn={other}"
