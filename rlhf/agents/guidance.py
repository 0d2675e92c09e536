"""Puts what the methods' guides say into the messages that the policy is shown."""

import re
from collections.abc import Sequence

from rlhf.agents.messages import escape_markup
from rlhf.algorithms.methods.base import Guide
from rlhf.episode import TURNS, Episode, Message
from rlhf.images import IMAGE_MARK
from rlhf.tracking.text import conversation


class Guidance:
    """One episode's advice. It stays where it was given, so that each context extends the one before."""

    def __init__(self, guides: Sequence[Guide], episode: Episode, markup: re.Pattern[str]) -> None:
        self._guides, self._markup = guides, markup
        self._advised: dict[int, tuple[Message, str]] = {}  # by position
        self._task: str | None = None
        self._turns = list[dict[str, str]]()
        for guide in guides:
            episode.notes |= guide.notes | {TURNS: self._turns}

    def shown(self, messages: list[Message]) -> tuple[list[Message], str]:
        """The messages of the next turn with their instructions and advice, and that turn's observation."""
        place = max((n for n, each in enumerate(messages) if each["role"] != "assistant"), default=None)
        if not self._guides or place is None:
            return messages, ""
        observation = text_of(messages[place])
        self._task = observation if self._task is None else self._task
        if self._advised.get(place, (None,))[0] != messages[place]:
            texts = [
                each.advice(self._task, observation, len(self._turns)) for each in self._guides if each.advice
            ]
            self._advised[place] = messages[place], without_markup(_joined(texts), self._markup)
        shown = list(messages)
        for position, (message, text) in self._advised.items():
            if text and shown[position : position + 1] == [message]:
                shown[position] = with_advice(message, text)
        return with_instruction(shown, _joined([each.instruction for each in self._guides])), observation

    def record(self, observation: str, reply: Message) -> None:
        """Notes a turn, for the methods to learn from."""
        self._turns.append({"observation": observation, "action": conversation([reply])})


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def without_markup(text: str, markup: re.Pattern[str]) -> str:
    """Escapes the template's markers in a stored text, which comes from a model or from data."""
    return escape_markup(text.replace(IMAGE_MARK, ""), markup)


def text_of(message: Message) -> str:
    """A message's text without its images. The content may be a list of parts, as in OpenAI's API."""
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(each.get("text", "") for each in content)
    return text.replace(IMAGE_MARK, "")


def with_advice(message: Message, advice: str) -> Message:
    """The message with the advice before it."""
    content, opening = message.get("content") or "", f"{advice}\n\n"
    joined = opening + content if isinstance(content, str) else [{"type": "text", "text": opening}, *content]
    return message | {"content": joined} if advice else message


def with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """Adds the instruction to the system message, or makes one of it."""
    if not instruction:
        return messages
    first, *others = messages
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": instruction}, *messages]
    return [first | {"content": f"{first['content']}\n\n{instruction}"}, *others]
