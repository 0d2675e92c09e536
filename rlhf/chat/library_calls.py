"""Reads tool calls with the `response_template` that some tokenizers bring."""

from typing import Any

from rlhf.chat.common_calls import Finder, Found, Parameters
from rlhf.errors import describe


def library_finder(tokenizer: Any, end: str) -> Finder | None:
    """None for a tokenizer without one. `end` is the marker that ends a turn of calls."""
    if not getattr(tokenizer, "response_template", None):
        return None

    def find(text: str, known: Parameters) -> list[tuple[int, int, Found]]:
        functions = [{"name": name, "parameters": {"properties": each}} for name, each in known.items()]
        tools = [{"type": "function", "function": each} for each in functions]
        try:
            message = tokenizer.parse_response(text + end, prefix="", tools=tools)
            made = [each["function"] for each in message.get("tool_calls") or ()]
            found: Found = [(each["name"], each.get("arguments") or {}) for each in made]
        except Exception as error:  # each kind of content has a parser of its own
            return [(0, len(text), [f"The tool call could not be read: {describe(error):.120}"])]
        said = (message.get("content") or "").strip()
        start = text.find(said) + len(said) if text.lstrip().startswith(said) else 0
        return [(start, len(text), found)] if found else []

    return find
