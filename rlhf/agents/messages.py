"""What an agent is given of a reply, and what the policy is given of an observation."""

import json
import re

from rlhf.agents.turn import Question, Turn
from rlhf.data.tool_calls import parse_tool_calls
from rlhf.episode import Message
from rlhf.images import IMAGE_MARK

_CUT = "\n[... {} characters cut ...]\n"


def read_turn(raw: str, question: Question, specials: re.Pattern[str], index: int) -> Turn:
    """A stop string that the agent asked for is left out of the text, as chat APIs do."""
    for stop in filter(None, question.stop):
        raw = raw.partition(stop)[0]
    text, calls, problems = parse_tool_calls(raw, question.tools) if question.tools else (raw, [], [])
    tool_calls = [
        # Nine letters and digits, since Mistral's templates take no other id.
        {"id": f"c{index:04d}n{n:03d}", "type": "function", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(calls)
    ]
    return Turn(specials.sub("", text), tool_calls, problems, index=index)


def identity(position: int, message: Message) -> str:
    """Equal for a message that we returned and for the same one as an agent sends it back."""
    calls = [each.get("function", each) for each in message.get("tool_calls") or ()]
    content = str(message.get("content") or "").strip()
    return json.dumps([position, message["role"], content, calls], sort_keys=True, default=str)


def observed(
    messages: list[Message], opening: list[Message], max_chars: int, specials: re.Pattern[str]
) -> list[Message]:
    """`opening` is the episode's first question, or empty if this is it. What it lacks is an observation."""
    if not messages or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise ValueError(f"messages should be a list of dicts with a 'role', not {messages!r:.80}")
    if not opening and messages[-1] == {"role": "user", "content": ""}:
        raise ValueError("the task has no prompt. Name its column with data.prompt_key")
    return [e if not opening or e in opening else _as_observation(e, max_chars, specials) for e in messages]


def _as_observation(message: Message, max_chars: int, specials: re.Pattern[str]) -> Message:
    """A long one loses its middle. A space keeps its text from being read as the model's special tokens."""
    text = message.get("content")
    if message["role"] == "assistant" or not isinstance(text, str):
        return message
    pieces = text.split(IMAGE_MARK) if message.get("images") else [text]
    cut = (_shortened(each, max(max_chars // len(pieces), 1)) for each in pieces)
    plain = (specials.sub(lambda found: f"{found[0][0]} {found[0][1:]}", each) for each in cut)
    return message | {"content": IMAGE_MARK.join(plain)}


def _shortened(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    half = max_chars // 2
    return text[: max_chars - half] + _CUT.format(len(text) - max_chars) + text[len(text) - half :]
