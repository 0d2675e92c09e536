"""Brings conversations into one form: OpenAI's messages, from those, ShareGPT's turns or a transcript."""

import re
from contextlib import suppress
from typing import Any

from rlhf.data.rows import Row, parse_cell, without_nulls
from rlhf.episode import Message
from rlhf.errors import InputError
from rlhf.images import IMAGE_MARK, BadImage, as_reference, is_image, with_parts

_SYSTEM_ROLES = ("system", "developer")
ROLES = (*_SYSTEM_ROLES, "user", "assistant", "tool")
_SPEAKERS = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_WRITTEN_OUT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SPEAKER_MARK = re.compile(r"\n\n(Human|Assistant):")  # in transcripts laid out like Anthropic's HH
_OPENING = re.compile(r"\s*Human:")
_TEXTS = (None, "text", "input_text", "output_text")  # types of a message's parts
_LOSS_MARKS = ("weight", "loss_weight", "loss_scale", "loss", "train", "training")
ASSISTANT_MARK = "\n\nAssistant:"


def read_messages(value: Any, origin: str) -> Any:
    """A list of messages, also one that a CSV cell spells out, is checked. Anything else stays as it is."""
    if isinstance(value, str) and _WRITTEN_OUT.match(value):
        value = _parsed(value, origin, "the messages")
    if not isinstance(value, list):
        return value
    messages = [_read_message(message, origin) for message in value]
    return value if messages == value else messages  # the row and its task then share them


def _read_message(message: Any, origin: str) -> Message:
    is_mapping = isinstance(message, dict)
    is_plain = is_mapping and len(message) == 2 and message.get("role") in ROLES
    if is_plain and type(message.get("content")) is str:
        return message
    read = without_nulls(message, but_in="arguments") if is_mapping else {}
    speaker = str(read.pop("from", read.get("role"))).lower()
    content = read.pop("value", read.get("content"))
    if (role := _SPEAKERS.get(speaker, speaker)) not in ROLES:
        known = ", ".join((*ROLES, *_SPEAKERS))
        raise InputError(f"{origin}: each message needs a 'role' out of {known}, unlike {message!r:.80}.")
    if speaker == "function_call":
        return {"role": role, "content": "", "tool_calls": _calls(content, origin)}
    try:
        if isinstance(content, list):
            read |= with_parts(part if is_image(part) else _text_of(part, origin) for part in content)
            content = read["content"]
        elif isinstance(content, str) and (images := read.get("images")):  # as `rlhf data` and Ollama have it
            read["images"] = [each and as_reference(each) for each in images]
            content = content if IMAGE_MARK in content else IMAGE_MARK * len(images) + content
    except BadImage as error:
        raise InputError(f"{origin}: {error}.") from None
    if not isinstance(content, str) and not (content is None and read.get("tool_calls")):
        raise InputError(f"{origin}: each message needs text as its 'content', unlike {message!r:.80}.")
    return read | {"role": role} | ({} if content is None else {"content": content})


def _text_of(part: Any, origin: str) -> str:
    match part:
        case str():
            return part
        case {"text": str(text)} | {"value": str(text)} | {"content": str(text)} if (
            part.get("type") in _TEXTS
        ):
            return text
    raise InputError(
        f"{origin}: a message holds {part!r:.60}, and only text and images are supported. Remove it."
    )


def is_trained(turn: Message) -> bool:
    """Whether this is an assistant's turn without OpenAI's, ms-swift's or Axolotl's mark for no loss."""
    marks = (str(turn.get(key)).lower() for key in _LOSS_MARKS)
    return turn["role"] == "assistant" and not any(mark in ("0", "0.0", "false") for mark in marks)


def _calls(value: Any, origin: str) -> list[dict[str, Any]]:
    value = _parsed(value, origin, "a function_call") if isinstance(value, str) else value
    calls = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(f"{origin}: a function_call needs a 'name' and 'arguments', unlike {value!r:.80}.")
    return [{"type": "function", "function": {"arguments": {}} | call} for call in calls]


def read_tools(value: Any, origin: str) -> list[Any]:
    """A row's tool schemas. ShareGPT keeps them as text, and without the wrapper that templates expect."""
    tools = _parsed(value, origin, "'tools'") if value and isinstance(value, str) else value or []
    if not isinstance(tools, list):
        raise InputError(f"{origin}: 'tools' should be a list of schemas, not {value!r:.60}.")
    return [
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "parameters" in tool and "type" not in tool
        else tool
        for tool in without_nulls(tools)
    ]


def _parsed(text: str, origin: str, what: str) -> Any:
    with suppress(ValueError):
        return parse_cell(text, origin)
    raise InputError(f"{origin}: {what} should be valid JSON, unlike {text!r:.60}. Fix or remove the row.")


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Opens a conversation with that system message, unless it has one."""
    has_one = messages and messages[0].get("role") in _SYSTEM_ROLES
    return messages if has_one or not system else [{"role": "system", "content": system}, *messages]


def with_context(
    prompt: str | list[Message], row: Row, origin: str, system: str | None = None
) -> str | list[Message]:
    """Puts the columns `system` and `history` in front. The argument `system` is for a row that has none."""
    system, history = row.get("system") or system, row.get("history")
    if not (system or history) or not prompt:
        return prompt
    history = _parsed(history, origin, "'history'") if history and isinstance(history, str) else history or []
    if not (isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)):
        raise InputError(
            f"{origin}: 'history' should be a list of [user, assistant] pairs. Fix or rename it."
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if (own := row.get("system")) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": own}, *messages]
    messages = with_system(messages, system)
    opening = [messages.pop(0)] if messages[0]["role"] == "system" else []
    for question, reply in history:
        opening += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return read_messages(opening, origin) + messages


def is_transcript(prompt: Any) -> bool:
    """Whether the prompt is a dialogue in plain text that awaits the assistant's reply."""
    return isinstance(prompt, str) and bool(
        _OPENING.match(prompt) and prompt.rstrip().endswith(ASSISTANT_MARK)
    )


def from_transcript(text: str) -> list[Message]:
    """A transcript as messages. One speaker's adjacent turns are joined, and an empty last one dropped."""
    _, *parts = _SPEAKER_MARK.split("\n\n" + text.lstrip())
    messages: list[Message] = []
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        earlier = messages.pop()["content"] if messages and messages[-1]["role"] == role else ""
        messages.append({"role": role, "content": f"{earlier}\n\n{words.strip()}".strip()})
    return messages if messages and messages[-1]["content"] else messages[:-1]
