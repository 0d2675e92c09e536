"""Plays an environment that an OpenEnv server offers, through its own client."""

import json
from contextlib import AsyncExitStack
from typing import Any

import aiohttp

from rlhf.agents.environment import seed_of
from rlhf.agents.policy import Policy
from rlhf.agents.tools.loop import ToolAgent, Toolbox
from rlhf.episode import Task
from rlhf.errors import Unavailable, describe
from rlhf.user_code import import_extra

_SECONDS = 60
_TOOL_ACTION_TITLES = ("Action", "CallToolAction", "ListToolsAction")  # the titles of an action's schema


class OpenEnv:
    """Plays an OpenEnv episode. An action with one text field is the reply, and any other JSON or a call."""

    def __init__(self, url: str, instruction: str = "", reset: dict[str, Any] | None = None) -> None:
        self._library = import_extra("openenv.core.generic_client")
        self._url, self._instruction, self._reset = url.rstrip("/"), instruction, reset or {}
        self._schema: dict[str, Any] | None = None

    async def __call__(self, task: Task, policy: Policy) -> None:
        async with AsyncExitStack() as stack:
            try:
                schema = await self._action_schema()
                client = await stack.enter_async_context(self._library.GenericEnvClient(base_url=self._url))
                result = await client.reset(
                    **{"seed": seed_of(task)} | self._reset | (task.row.get("reset") or {})
                )
            except Exception as error:  # no reply has been sampled, so none can be the cause
                raise Unavailable(f"the OpenEnv server gave no episode: {describe(error)}") from None
            *earlier, last = task.messages
            opening = "\n\n".join(
                filter(None, [self._instruction, last["content"], _text(result.observation)])
            )
            messages = [*earlier, last | {"content": opening}]
            if schema.get("title") in _TOOL_ACTION_TITLES:
                listed = (await client.step({"type": "list_tools"})).observation["tools"]
                toolbox = Toolbox([_Tool(client, each, policy) for each in listed])
                await ToolAgent([], _SECONDS)(task, policy, toolbox, messages)
                return
            text_field = _only_text_field(schema)
            while not result.done:
                turn = await policy.chat(messages, json_schema=None if text_field else schema)
                result = await client.step(
                    {text_field: turn.answer} if text_field else json.loads(turn.answer)
                )
                policy.reward(result.reward or 0.0)
                messages += [turn.message, {"role": "user", "content": _text(result.observation)}]

    async def _action_schema(self) -> dict[str, Any]:
        if self._schema is None:
            timeout = aiohttp.ClientTimeout(total=_SECONDS)
            async with aiohttp.request(
                "GET", f"{self._url}/schema", timeout=timeout, raise_for_status=True
            ) as got:
                schema = (await got.json())["action"]
            schema.get("properties", {}).pop("metadata", None)  # every action has it, and no policy needs it
            self._schema = schema
        return self._schema


class _Tool:
    def __init__(self, client: Any, listed: dict[str, Any], policy: Policy) -> None:
        self._client, self._policy, self.name = client, policy, listed["name"]
        function = {
            "name": self.name,
            "description": listed["description"],
            "parameters": listed["input_schema"],
        }
        self.schema = {"type": "function", "function": function}

    async def call(self, arguments: dict[str, Any], task: Task, seconds: float) -> tuple[Any, str | None]:
        result = await self._client.step(
            {"type": "call_tool", "tool_name": self.name, "arguments": arguments}
        )
        self._policy.reward(result.reward or 0.0)
        if error := result.observation.get("error"):
            return f"Error: {_text(error)}", "tool_errors"
        value = result.observation.get("result")
        return _text(value.get("data", value) if isinstance(value, dict) else value), None


def _only_text_field(schema: dict[str, Any]) -> str | None:
    properties = schema.get("properties", {})
    match schema.get("required") or list(properties):
        case [name] if properties[name].get("type") == "string" and "enum" not in properties[name]:
            return name
    return None


def _text(observation: Any) -> str:
    """One field of text is shown as it is, and anything else as JSON."""
    if isinstance(observation, dict):
        observation = {key: value for key, value in observation.items() if value not in (None, "", [], {})}
        observation = next(iter(observation.values()), "") if len(observation) < 2 else observation
    return observation if isinstance(observation, str) else json.dumps(observation, ensure_ascii=False)
