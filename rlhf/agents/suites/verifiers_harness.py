"""A harness for verifiers that chats and calls the task's tools in this process."""

import json
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harness import Harness
from verifiers.v1.runtimes import ProgramResult

from rlhf.agents.tools.loop import Tool
from rlhf.agents.tools.mcp_servers import McpTools
from rlhf.episode import Message, Task
from rlhf.recipe.agent import McpServer

__all__ = ["ChatHarness"]

_NO_TASK, _TOOL_SECONDS = Task("", "", None, "", {}, ""), 600


class ChatHarness(Harness[HarnessConfig]):  # type: ignore[misc]
    """Like the library's `null` harness, without its download and its process for each turn."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
    ) -> Any:
        """Goes on until the policy answers without a call."""
        system, prompt = self.resolve_prompt(data)
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        messages += (
            [{"role": "user", "content": prompt}]
            if isinstance(prompt, str)
            else map(message_to_wire, prompt or ())
        )
        async with AsyncExitStack() as stack:
            tools: dict[str, Tool] = {}
            for url in mcp_urls.values():
                listed = await stack.enter_async_context(McpTools(McpServer(url=url)).connected())
                tools |= {each.name: each for each in listed}
            offered = {"tools": [each.schema for each in tools.values()]} if tools else {}
            session = aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {secret}"}, timeout=aiohttp.ClientTimeout()
            )
            await stack.enter_async_context(session)
            while True:
                request = {"model": ctx.model, "messages": messages, **offered}
                async with session.post(f"{endpoint}/chat/completions", json=request) as response:
                    if not response.ok:  # at a limit, the episode is scored as it stands
                        text = await response.text()
                        return ProgramResult(int("reached its limit" not in text), "", text)
                    messages.append(reply := (await response.json())["choices"][0]["message"])
                if not reply.get("tool_calls"):
                    return ProgramResult(0, reply.get("content") or "", "")
                for call in reply["tool_calls"]:
                    tool, arguments = (
                        tools[call["function"]["name"]],
                        json.loads(call["function"]["arguments"]),
                    )
                    content, _ = await tool.call(arguments, _NO_TASK, _TOOL_SECONDS)
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(content)})
