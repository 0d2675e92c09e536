"""Translates between OpenAI's chat completions and the policy client. A bad request is a ValueError."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rlhf.agents.turn import Question, Schema, Turn, tools_for
from rlhf.episode import Message
from rlhf.images import with_parts

MODEL = "policy"
Json = dict[str, Any]

# Each field with the values that we can honour, and what to do about any other.
_REFUSED: dict[str, tuple[list[Any], str]] = {
    "n": ([1], "Send one request for each reply"),
    "functions": ([[]], "Use 'tools'"),
    "function_call": (["auto", "none"], "Use 'tools'"),
    "logprobs": ([False], "Remove it"),
    "top_logprobs": ([0], "Remove it"),
    "web_search_options": ([], "Give the policy a tool of your own"),
    "logit_bias": ([{}], "Training samples from the policy as it is; remove it"),
    "modalities": ([["text"]], "The policy reads and writes only text"),
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_FIELDS = ("name", "tool_call_id", "reasoning_content")


class ChatCompletions:
    """Serves `/v1/chat/completions`, the API that the other two are translated to."""

    def question(self, body: Json) -> Question:
        """Reads a request."""
        return read_request(body)

    def response(self, turn: Turn, body: Json) -> Json:
        """The whole response to a request."""
        choice = {
            "index": 0,
            "message": _message(turn),
            "finish_reason": finish_reason(turn),
            "logprobs": None,
        }
        return {**_heading("chat.completion", body), "choices": [choice], "usage": _usage(turn)}

    def events(self, turn: Turn, body: Json) -> Iterator[str]:
        """The same response as server-sent events."""
        return (f"data: {each}" for each in (*map(json.dumps, _chunks(turn, body)), "[DONE]"))

    @staticmethod
    def error(message: str, code: str) -> Json:
        """The body of an error response."""
        return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def read_request(body: Json) -> Question:
    """Turns the body of a chat completion request into a question for the policy."""
    for key, (honoured, advice) in _REFUSED.items():
        if body.get(key) is not None and body[key] not in honoured:
            raise ValueError(f"{key}={body[key]!r:.60} is not supported. {advice}.")
    messages = [_read_message(each) for each in objects(body, "messages")]
    if not messages:
        raise ValueError("'messages' should hold at least one message.")
    tools = [_read_tool(each) for each in objects(body, "tools")]
    limits = [body[key] for key in ("max_tokens", "max_completion_tokens") if body.get(key) is not None]
    if any(type(limit) is not int or limit < 1 for limit in limits):
        raise ValueError("'max_tokens' and 'max_completion_tokens' should be whole numbers, 1 or more.")
    stop = body.get("stop") or []
    stops = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(each, str) and each for each in stops):
        raise ValueError("'stop' should be a string or a list of strings, none of them empty.")
    if not isinstance(body.get("stream_options") or {}, dict):
        raise ValueError("'stream_options' should be an object.")
    choice = body.get("tool_choice") or "auto"
    offered, must_call = tools_for(
        _function(choice, "tool_choice")["name"] if isinstance(choice, dict) else choice, tools
    )
    schema = _read_format(body.get("response_format"))
    return Question(messages, offered, min(limits, default=None), tuple(stops), must_call, schema)


def _read_format(wanted: Any) -> Json | None:
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ValueError(f"response_format={wanted!r:.60} is not supported. Use 'json_object', or give a schema.")


def objects(holder: Json, key: str) -> list[Json]:
    """The list under that key, which may be absent."""
    items = holder.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"'{key}' should be a list of objects.")
    return items


def _function(holder: Json, what: str) -> Json:
    function = holder.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"Each {what} should have a 'function' with a 'name'. No other type is supported.")
    return {key: value for key, value in function.items() if value is not None}


def _read_tool(tool: Json) -> Schema:
    function = _function(tool, "tool")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise ValueError(f"The 'parameters' of '{function['name']}' should be the JSON schema of an object.")
    return {"type": "function", "function": function}


def _read_message(given: Json) -> Message:
    role = given.get("role")
    if role not in _ROLES:
        raise ValueError(f"A message's role should be one of {', '.join(_ROLES)}, not {role!r:.40}.")
    message: Message = {"role": "system" if role == "developer" else role, **_read_content(given)}
    message |= {key: given[key] for key in _OTHER_FIELDS if isinstance(given.get(key), str)}
    if calls := objects(given, "tool_calls"):
        message["tool_calls"] = [_read_call(call) for call in calls]
    return message


def _read_content(message: Json) -> Message:
    if isinstance(message.get("content"), str):
        return {"content": message["content"]}
    parts: list[Any] = []
    for part in objects(message, "content"):
        match part:
            case {"text": str(text)}:
                parts += ["\n", text] if parts and isinstance(parts[-1], str) else [text]
            case {"image_url": {"url": str(url)} | str(url)} if url.startswith("data:"):
                parts.append({"url": url})
            case {"type": "image_url" | "input_image"}:
                raise ValueError("No address is fetched, and no file is read. Send the image as a data: URL.")
            case _:
                raise ValueError(
                    f"Content of type {part.get('type')!r:.40} is not supported. Send text or images."
                )
    return with_parts(parts)


def _read_call(call: Json) -> Json:
    function = _function(call, "tool call")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError(f"The arguments of the call to '{function['name']}' should be a JSON object.")
    named = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _chunks(turn: Turn, request: Json) -> Iterator[Json]:
    heading, message = _heading("chat.completion.chunk", request), _message(turn)
    calls = [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.pop("tool_calls", []))]
    for delta in (message, *calls):
        yield {**heading, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {**heading, "choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason(turn)}]}
    if (request.get("stream_options") or {}).get("include_usage"):
        yield {**heading, "choices": [], "usage": _usage(turn)}


def models() -> Json:
    """The response to `GET /v1/models`."""
    return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "rlhf"}]}


def _heading(kind: str, request: Json) -> Json:
    name, model = f"chatcmpl-{secrets.token_hex(12)}", request.get("model") or MODEL
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def _message(turn: Turn) -> Json:
    is_apart = turn.reasoning and turn.content == turn.answer
    message: Json = turn.message | ({"reasoning_content": turn.reasoning} if is_apart else {})
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        message["content"] = turn.content or None
    return message


def finish_reason(turn: Turn) -> str:
    """How a turn ended, in OpenAI's words. A repaired reply is whole, even if the policy's was cut off."""
    if turn.finish != "stop" and not turn.was_repaired:
        return "length"
    return "tool_calls" if turn.tool_calls else "stop"


def _usage(turn: Turn) -> Json:
    prompt, reply = turn.prompt_tokens, turn.reply_tokens
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
