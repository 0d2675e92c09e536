"""Reads a row's replies, and parts them from a prompt that they repeat."""

import os
from itertools import takewhile

from rlhf.data.columns import cell
from rlhf.data.messages import ASSISTANT_MARK, read_messages
from rlhf.data.rows import Row
from rlhf.episode import Message
from rlhf.errors import InputError


def read_reply(row: Row, origin: str, column: str) -> list[Message]:
    """A row's reply as messages, whether the column holds text or messages."""
    reply = cell(row, column)
    reply = read_messages([reply] if isinstance(reply, dict) else reply, origin)
    if isinstance(reply, str | int | float) and not isinstance(reply, bool) and reply == reply:  # not NaN
        return [{"role": "assistant", "content": str(reply)}]
    if not reply or not isinstance(reply, list):
        raise InputError(
            f"{origin}: '{column}' should be text or messages, not {reply!r:.60}. Fix or remove the row."
        )
    return reply


def separate(
    prompt: str | list[Message] | None, replies: list[list[Message]]
) -> tuple[str | list[Message], list[list[Message]]]:
    """Returns the prompt, and the replies without it. They may repeat it, or be its only place."""
    first = replies[0]
    if first[0]["role"] != "assistant" and replies[-1][0]["role"] == "assistant":  # only it has the prompt
        replies = [first, first[:-1] + replies[-1]]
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
    before, mark, _ = opening.rpartition(ASSISTANT_MARK)
    prompt = before + mark if mark else opening.rpartition(" ")[0].rstrip()
    return prompt, [[{"role": "assistant", "content": text[len(prompt) :]}] for text in texts]


def _before_assistant(messages: list[Message]) -> int:
    return next((index for index, each in enumerate(messages) if each["role"] == "assistant"), len(messages))
