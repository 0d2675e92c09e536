"""What an agent is given of a reply, and what the policy is given of an observation."""

import json
import re
from collections.abc import Callable

from rlhf.agents.turn import Question, Turn
from rlhf.chat.format import Reading
from rlhf.episode import Message
from rlhf.images import IMAGE_MARK

_CUT = "\n[... {} characters cut ...]\n"


def as_turn(reading: Reading, specials: re.Pattern[str], number: int, answer_only: bool) -> Turn:
    """Makes the turn that the agent is given. `number` counts the episode's calls of the policy."""
    tool_calls = [
        # Nine letters and digits, since Mistral's templates take no other id.
        {"id": f"c{number:04d}n{n:03d}", "type": "function", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(reading.calls)
    ]
    text, reasoning, answer = (specials.sub("", e) for e in (reading.text, reading.reasoning, reading.answer))
    return Turn(
        answer if answer_only else text, tool_calls, reading.problems, reasoning=reasoning, answer=answer
    )


def before_stops(raw: str, question: Question) -> str:
    """Cuts the text before any stop string that the agent asked for, as chat APIs do."""
    for stop in filter(None, question.stop):
        raw = raw.partition(stop)[0]
    return raw


def identity(position: int, message: Message) -> str:
    """A key that is equal for a message that we returned and for the copy that an agent sends back."""
    calls = [each.get("function", each) for each in message.get("tool_calls") or ()]
    content = str(message.get("content") or "").strip()
    return json.dumps([position, message["role"], content, calls], sort_keys=True, default=str)


class Incremental:
    """Converts each message of a growing conversation once. The messages that it is given must not change."""

    def __init__(self, convert: Callable[[int, Message], Message]) -> None:
        self._convert, self._given, self._converted = convert, list[Message](), list[Message]()

    def __call__(self, messages: list[Message]) -> list[Message]:
        known = len(self._given) if messages[: len(self._given)] == self._given else 0
        new = [self._convert(position, messages[position]) for position in range(known, len(messages))]
        self._given, self._converted = messages, self._converted[:known] + new
        return self._converted


class Observations:
    """Shortens and escapes observations: the messages that are not in the episode's first question."""

    def __init__(self, max_chars: int, markup: re.Pattern[str]) -> None:
        self._max_chars, self._markup = max_chars, markup
        self._opening = list[Message]()
        self._converted = Incremental(self._as_observation)

    def shown(self, question: Question) -> list[Message]:
        """The question's messages as the policy sees them. Raises ValueError if they are malformed."""
        messages = question.messages
        if not messages or not all(isinstance(each, dict) and "role" in each for each in messages):
            raise ValueError(f"messages should be a list of dicts with a 'role', not {messages!r:.80}")
        if not self._opening:
            if messages[-1] == {"role": "user", "content": ""}:
                raise ValueError("the task has no prompt. Name its column with data.prompt_key")
            self._opening = messages
        return self._converted(messages)

    def _as_observation(self, _: int, message: Message) -> Message:
        """A long one loses its middle. A space keeps its text from being read as the model's markers."""
        text = message.get("content")
        if message["role"] == "assistant" or not isinstance(text, str) or message in self._opening:
            return message
        pieces = text.split(IMAGE_MARK) if message.get("images") else [text]
        if message["role"] not in ("system", "developer"):  # such as a second agent's instructions
            pieces = [_shortened(each, max(self._max_chars // len(pieces), 1)) for each in pieces]
        return message | {"content": IMAGE_MARK.join(escape_markup(each, self._markup) for each in pieces)}


def escape_markup(text: str, markup: re.Pattern[str]) -> str:
    """Puts a space after the first character of each of the template's markers, which makes it plain text."""
    return markup.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)


def _shortened(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    half = max_chars // 2
    return text[: max_chars - half] + _CUT.format(len(text) - max_chars) + text[len(text) - half :]
