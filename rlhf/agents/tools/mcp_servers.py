"""The tools of an MCP server, through the official SDK. Each episode has a connection of its own."""

import asyncio
import json
import sys
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from rlhf.agents.policy import Policy
from rlhf.agents.tools.loop import Tool, Toolbox
from rlhf.episode import Task
from rlhf.errors import InputError, Unavailable, describe
from rlhf.recipe.agent import McpServer
from rlhf.user_code import import_extra

_START_SECONDS = 120
_CONNECTION_CLOSED = -32000


class McpTools:
    """Opens a server's toolbox for an episode."""

    def __init__(self, server: McpServer) -> None:
        self._server, self._sdk = server, import_extra("mcp")

    def check(self) -> None:
        """Starts the server once, and raises InputError unless it lists its tools."""

        async def try_once() -> None:
            async with self.connected():
                pass

        try:
            with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
                thread.submit(asyncio.run, try_once()).result()
        except Unavailable as error:
            raise InputError(f"agent.mcp: {error}. Correct its command or address.") from None

    @asynccontextmanager
    async def __call__(self, task: Task, policy: Policy) -> AsyncIterator[Toolbox]:
        async with self.connected() as tools:
            yield Toolbox(tools)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[list[Tool]]:
        """Gives the server's tools until the block ends. Raises Unavailable if it does not start."""
        server, stack = self._server, AsyncExitStack()
        try:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
            try:
                async with asyncio.timeout(_START_SECONDS):
                    client = await stack.enter_async_context(
                        self._sdk.Client(server.url or self._process(log))
                    )
                    listed = list((page := await client.list_tools()).tools)
                    while page.next_cursor:
                        listed += (page := await client.list_tools(cursor=page.next_cursor)).tools
            except Exception as error:  # each transport has errors of its own
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                log.seek(0)
                cause = f"{describe(error)} {log.read()[-300:]}".strip()
                raise Unavailable(f"the MCP server {server} did not start ({cause})") from None
            if unknown := set(server.tools or ()) - {each.name for each in listed}:
                raise Unavailable(f"the MCP server {server} has no tool '{min(unknown)}'")
            yield [
                _McpTool(client, e, self._sdk.MCPError)
                for e in listed
                if e.name in (server.tools or [e.name])
            ]
        finally:
            await stack.aclose()  # without the block's own error, which the SDK would wrap in groups

    def _process(self, log: Any) -> Any:
        server = self._server
        command = sys.executable if server.command == "python" else server.command
        parameters = self._sdk.StdioServerParameters(command=command, args=server.args, env=server.env)
        return self._sdk.stdio_client(parameters, log)


class _McpTool:
    def __init__(self, client: Any, listed: Any, error_type: type[Exception]) -> None:
        self._client, self._error_type, self.name = client, error_type, listed.name
        function = {
            "name": listed.name,
            "description": listed.description or "",
            "parameters": listed.input_schema,
        }
        self.schema = {"type": "function", "function": function}

    async def call(self, arguments: dict[str, Any], task: Task, seconds: float) -> tuple[Any, str | None]:
        try:
            result = await self._client.call_tool(self.name, arguments, read_timeout_seconds=seconds)
        except self._error_type as error:
            if getattr(error, "code", None) == _CONNECTION_CLOSED:
                raise RuntimeError(f"the MCP server ended in a call of {self.name}") from None
            return f"Error: {describe(error)}", "tool_errors"
        parts = [_part(each) for each in result.content] or [json.dumps(result.structured_content)]
        content = "\n".join(parts) if all(isinstance(each, str) for each in parts) else parts
        return content, "tool_errors" if result.is_error else None


def _part(block: Any) -> Any:
    if block.type == "image":
        return {"type": "image", "base64": block.data}
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type}, which cannot be shown]" if text is None else text
