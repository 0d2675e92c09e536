"""OpenAI's Responses API, as a translation to and from chat completions. A bad request is a ValueError."""

import json
import math
import secrets
import time
from collections.abc import Iterator
from typing import Any

from rlhf.agents.api import chat_completions
from rlhf.agents.api.chat_completions import MODEL, Json, objects
from rlhf.agents.turn import Question, Turn


class Responses:
    """Serves `/v1/responses`. It remembers an episode's responses, for `previous_response_id`."""

    error = staticmethod(chat_completions.ChatCompletions.error)

    def __init__(self) -> None:
        self._items: dict[str, list[Json]] = {}

    def question(self, body: Json) -> Question:
        """Reads a request."""
        for key in ("conversation", "background", "prompt", "top_logprobs"):
            if body.get(key):
                raise ValueError(f"'{key}' is not supported. Remove it.")
        instructions = (
            [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        )
        choice, wanted = body.get("tool_choice"), (body.get("text") or {}).get("format")
        request = {
            "messages": instructions + _messages(self._input(body)),
            "tools": [_as_function(each) for each in objects(body, "tools")],
            "tool_choice": _as_function(choice) if isinstance(choice, dict) else choice,
            "response_format": wanted and {"type": wanted.get("type"), "json_schema": wanted},
            "max_tokens": body.get("max_output_tokens"),
        }
        return chat_completions.read_request(request)

    def response(self, turn: Turn, body: Json) -> Json:
        """The whole response to a request."""
        name, output = f"resp_{secrets.token_hex(12)}", list(_output(turn))
        self._items[name] = self._input(body) + output
        usage = {
            "input_tokens": turn.prompt_tokens,
            "output_tokens": turn.reply_tokens,
            "total_tokens": turn.prompt_tokens + turn.reply_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        # The Agents SDK raises at an incomplete response, and the episode would then go unscored. So a reply
        # that the recipe's limit cut is complete here, and only the request's own limit is reported.
        is_at_own_limit = turn.reply_tokens >= (body.get("max_output_tokens") or math.inf)
        is_cut = is_at_own_limit and chat_completions.finish_reason(turn) == "length"
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.get("model") or MODEL,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": body.get("tools") or [],
            "usage": usage,
        }

    def events(self, turn: Turn, body: Json) -> Iterator[str]:
        """The same response as server-sent events."""
        for number, event in enumerate(_events(self.response(turn, body))):
            yield f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': number})}"

    def _input(self, body: Json) -> list[Json]:
        given, earlier = body.get("input"), body.get("previous_response_id")
        if earlier and earlier not in self._items:
            raise ValueError("'previous_response_id' names no response of this episode.")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(body, "input")
        return self._items.get(earlier or "", []) + items


def _as_function(given: Json) -> Json:
    if given.get("type") != "function":
        raise ValueError(f"A tool of type {given.get('type')!r:.40} is not supported. Use functions.")
    return {"function": {key: given.get(key) for key in ("name", "description", "parameters")}}


def _messages(items: list[Json]) -> list[Json]:
    """The reasoning, text and calls of one reply are items in a row."""
    messages: list[Json] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
            )
        elif kind == "message" and item.get("role") != "assistant":
            messages.append(item)
        elif kind in ("message", "function_call", "reasoning"):
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or (kind != "function_call" and "content" in last):
                messages.append(last := {"role": "assistant"})
            if kind == "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                last.setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
            elif kind == "reasoning":
                last["reasoning_content"] = "\n".join(each["text"] for each in objects(item, "content"))
            else:
                last["content"] = item.get("content")
        else:
            raise ValueError(
                f"An item of type {kind!r:.40} is not supported. Send messages and function calls."
            )
    return messages


def _output(turn: Turn) -> Iterator[Json]:
    def item(kind: str, **fields: Any) -> Json:
        return {"id": f"item_{secrets.token_hex(12)}", "type": kind, "status": "completed", **fields}

    if turn.reasoning:
        yield item("reasoning", summary=[], content=[{"type": "reasoning_text", "text": turn.reasoning}])
    if turn.answer or not turn.tool_calls:
        text = {"type": "output_text", "text": turn.answer, "annotations": []}
        yield item("message", role="assistant", content=[text])
    for call in turn.tool_calls:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        yield item("function_call", call_id=call["id"], name=call["function"]["name"], arguments=arguments)


def _events(response: Json) -> Iterator[Json]:
    yield {"type": "response.created", "response": response | {"status": "in_progress", "output": []}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        emptied = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        yield {"type": "response.output_item.added", "output_index": index, "item": item | emptied}
        if item["type"] == "function_call":
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
            yield {"type": "response.function_call_arguments.done", **place, **whole}
        elif item["type"] == "message":
            (part,), place = item["content"], place | {"content_index": 0}
            yield {"type": "response.content_part.added", **place, "part": part | {"text": ""}}
            yield {"type": "response.output_text.delta", **place, "delta": part["text"], "logprobs": []}
            yield {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []}
            yield {"type": "response.content_part.done", **place, "part": part}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}
