"""Finds the replies that the offline stages learn from: one to imitate, or a chosen and a rejected one."""

import math
import os
from dataclasses import dataclass
from itertools import takewhile

from rlhf.data.columns import Table, cell, checked_message
from rlhf.data.layouts import Columns, make_task, read_prompt
from rlhf.data.readers import Row
from rlhf.episode import Message, Task
from rlhf.errors import InputError

PAIR_COLUMNS = ("chosen", "rejected")
REPLY_COLUMNS = ("completion", "response", "output", "answer", "solution")
_ASSISTANT_MARK = "\n\nAssistant:"  # in transcripts laid out like Anthropic's HH


@dataclass(frozen=True)
class Demonstration:
    """The task's prompt is context. In each reply, the assistant's turns are the actions."""

    task: Task  # its prompt is "" for plain text
    replies: list[list[Message]]
    margin: float
    is_bare_text: bool  # the row does not say where a prompt ends


def reply_columns(table: Table, prompt_key: str | None = None, answer_key: str | None = None) -> list[str]:
    """Two for pairs, one for a reply, a whole conversation or plain text, and none for bare prompts."""
    pair = [column for name in PAIR_COLUMNS if (column := table.find([name]))]
    if len(pair) == 2:
        return pair
    prompt = Columns.of(table, prompt_key, answer_key).prompt
    if _is_conversation(table, prompt):
        return [str(prompt)]
    column = table.find(REPLY_COLUMNS, answer_key) if prompt else table.find(["text"])
    if column is None and _is_conversation(table, table.find(["messages"])):
        column = table.find(["messages"])  # beside a column that repeats its first turn
    return [column] if column else []


def _is_conversation(table: Table, column: str | None) -> bool:
    match cell(table.rows[0][1], column):
        case [*_, {"role": "assistant"}]:
            return True
    return False


def read_demonstrations(
    table: Table, prompt_key: str | None = None, answer_key: str | None = None
) -> list[Demonstration]:
    columns, sides = Columns.of(table, prompt_key, answer_key), reply_columns(table, prompt_key, answer_key)
    if not sides:
        raise InputError(
            f"{table.path} has no replies among its columns {table.names}. Give 'messages' that end with the "
            "assistant, 'prompt' and 'completion', 'chosen' and 'rejected', or 'text'."
        )
    demonstrations = []
    for origin, row in table.rows:
        has_prompt = columns.prompt is not None and columns.prompt not in sides
        prompt = read_prompt(row, origin, str(columns.prompt)) if has_prompt else None
        prompt, replies = _separate(prompt, [_read_reply(row, origin, side) for side in sides])
        if not all(reply and reply[-1]["role"] == "assistant" for reply in replies):
            raise InputError(
                f"{origin}: '{sides[0]}' should end with the assistant's turn. Fix or remove the row."
            )
        task = make_task(
            row, origin, prompt, cell(row, columns.answer), cell(row, columns.source) or table.path.stem
        )
        margin = _read_margin(row, origin) if len(sides) == 2 else 0.0
        demonstrations.append(
            Demonstration(task, replies, margin, not has_prompt and isinstance(prompt, str))
        )
    return demonstrations


def _read_reply(row: Row, origin: str, column: str) -> list[Message]:
    reply = cell(row, column)
    if isinstance(reply, str | int | float) and not isinstance(reply, bool):
        return [{"role": "assistant", "content": str(reply)}]
    if not reply or not isinstance(reply, list | dict):
        raise InputError(
            f"{origin}: '{column}' should be text or messages, not {reply!r:.60}. Fix or remove the row."
        )
    return [checked_message(message, origin) for message in (reply if isinstance(reply, list) else [reply])]


def _separate(
    prompt: str | list[Message] | None, replies: list[list[Message]]
) -> tuple[str | list[Message], list[list[Message]]]:
    """Replies may repeat the prompt, or be the only place that holds it."""
    first = replies[0]
    if first[0]["role"] != "assistant" and not (isinstance(prompt, list) and first[: len(prompt)] != prompt):
        if len(replies) == 2:
            turns = zip(first[:-1], replies[1][:-1], strict=False)
            shared = len(list(takewhile(lambda sides: sides[0] == sides[1], turns)))
        else:
            shared = len(prompt) if isinstance(prompt, list) else _before_assistant(first)
        return first[:shared], [reply[shared:] for reply in replies]
    if prompt is not None or len(replies) == 1 or any(len(reply) > 1 for reply in replies):
        return prompt or "", replies
    texts = [reply[0].get("content", "") for reply in replies]
    opening = os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
    # Replies often start alike, so the opening is cut back to the assistant's mark, or else to a whole word.
    before, mark, _ = opening.rpartition(_ASSISTANT_MARK)
    prompt = before + mark if mark else opening.rpartition(" ")[0].rstrip()
    return prompt, [[{"role": "assistant", "content": text[len(prompt) :]}] for text in texts]


def _before_assistant(messages: list[Message]) -> int:
    return next((index for index, each in enumerate(messages) if each["role"] == "assistant"), len(messages))


def _read_margin(row: Row, origin: str) -> float:
    margin = cell(row, "margin") or 0.0
    if not isinstance(margin, int | float) or not math.isfinite(margin):
        raise InputError(f"{origin}: 'margin' should be a number, not {margin!r:.60}. Fix or remove the row.")
    return float(margin)
