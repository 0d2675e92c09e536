"""Anthropic's Messages API, as a translation to and from chat completions. A bad request is a ValueError."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from rlhf.agents.api import chat_completions
from rlhf.agents.api.chat_completions import MODEL, Json, objects
from rlhf.agents.turn import Question, Turn

_DELTAS = {"text": "text", "thinking": "thinking", "tool_use": "input"}  # the field that a block streams


class Messages:
    """Serves `/v1/messages`. Reasoning is returned only to a request that asks for `thinking`."""

    def question(self, body: Json) -> Question:
        """Reads a request."""
        system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        messages = system + [each for given in objects(body, "messages") for each in _messages(given)]
        if messages and messages[-1]["role"] == "assistant":
            raise ValueError("A reply cannot be begun for the policy. End 'messages' with the user's turn.")
        choice = body.get("tool_choice") or {"type": "auto"}
        choices = {"any": "required", "tool": {"function": {"name": choice.get("name")}}}
        wanted = (body.get("output_config") or {}).get("format") or body.get("output_format")
        request = {
            "messages": messages,
            "tools": list(map(_as_function, objects(body, "tools"))),
            "tool_choice": choices.get(choice["type"], choice["type"]),
            "response_format": wanted and {"type": wanted.get("type"), "json_schema": wanted},
            "max_tokens": body.get("max_tokens"),
            "stop": body.get("stop_sequences"),
        }
        return chat_completions.read_request(request)

    def response(self, turn: Turn, body: Json) -> Json:
        """The whole response to a request."""
        blocks: list[Json] = []
        if turn.reasoning and (body.get("thinking") or {}).get("type", "disabled") != "disabled":
            blocks.append({"type": "thinking", "thinking": turn.reasoning, "signature": ""})
        if turn.answer or not turn.tool_calls:
            blocks.append({"type": "text", "text": turn.answer})
        for call in turn.tool_calls:
            function = call["function"]
            blocks.append(
                {
                    "type": "tool_use",
                    "id": call["id"],
                    "name": function["name"],
                    "input": function["arguments"],
                }
            )
        reasons = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": body.get("model") or MODEL,
            "content": blocks,
            "stop_reason": reasons[chat_completions.finish_reason(turn)],
            "stop_sequence": None,
            "usage": {"input_tokens": turn.prompt_tokens, "output_tokens": turn.reply_tokens},
        }

    def events(self, turn: Turn, body: Json) -> Iterator[str]:
        """The same response as server-sent events."""
        for event in _events(self.response(turn, body)):
            yield f"event: {event['type']}\ndata: {json.dumps(event)}"

    @staticmethod
    def error(message: str, code: str) -> Json:
        """The body of an error response."""
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message, "code": code}}


def _as_function(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise ValueError(
            f"The tool {tool.get('name')!r:.40} has no 'input_schema'. Only your own tools work."
        )
    function = {"name": tool.get("name"), "description": tool.get("description")}
    return {"function": function | {"parameters": tool["input_schema"]}}


def _messages(given: Json) -> list[Json]:
    """Tools' results are blocks of the user's message here, and messages of their own in a chat."""
    if isinstance(given.get("content"), str):
        return [given]
    results: list[Json] = []
    message: Json = {"role": given.get("role"), "content": [], "tool_calls": []}
    for block in objects(given, "content"):
        match block.get("type"):
            case "tool_result":
                content = block.get("content")
                content = content if isinstance(content, str) else list(map(_part, objects(block, "content")))
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                message["tool_calls"].append({"id": block.get("id"), "function": function})
            case "thinking":
                message["reasoning_content"] = block.get("thinking")
            case _:
                message["content"].append(_part(block))
    return results if results and not message["content"] else [*results, message]


def _part(block: Json) -> Any:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"image_url": f"data:;base64,{data}"}
        case {"type": "image"}:
            return {"type": "image_url"}
    return block


def _events(message: Json) -> Iterator[Json]:
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        key = _DELTAS[block["type"]]
        delta = {"type": f"{key}_delta", key: block[key]}
        if key == "input":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block[key])}
        yield {
            "type": "content_block_start",
            "index": index,
            "content_block": block | {key: type(block[key])()},
        }
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
    yield {"type": "message_stop"}
