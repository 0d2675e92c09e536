"""An OpenAI-compatible chat endpoint on loopback, for one episode.

Each episode has a server of its own. That costs one socket, and nothing of an episode outlives it.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from rlhf.agents import openai_format
from rlhf.agents.turn import LimitReached, Turn
from rlhf.errors import describe

_MAX_BODY_BYTES = 64 * 2**20
_CLOSING_SECONDS = 0.1


@asynccontextmanager
async def serving(chat: Callable[..., Awaitable[Turn]]) -> AsyncIterator[tuple[str, str]]:
    """Gives the base URL and the key. If a turn fails, so does this block, whatever the agent made of it."""
    endpoint = _Endpoint(chat)
    server = web.Server(endpoint.handle, access_log=None, handler_cancellation=True, lingering_time=1)
    runner = web.ServerRunner(server, shutdown_timeout=_CLOSING_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}{endpoint.root}", endpoint.key
    except Exception:
        if endpoint.failure is None:
            raise
    finally:
        endpoint.close()
        await asyncio.shield(_close(endpoint, runner))
    if endpoint.failure is not None:
        raise endpoint.failure


async def _close(endpoint: "_Endpoint", runner: web.ServerRunner) -> None:
    await asyncio.gather(*endpoint.handlers, return_exceptions=True)
    await runner.cleanup()


class _Endpoint:
    def __init__(self, chat: Callable[..., Awaitable[Turn]]) -> None:
        self._ask, self._open = chat, True
        self.root = f"/{secrets.token_hex(8)}/v1"  # the system may give the port to a later episode
        self.key = f"sk-{secrets.token_urlsafe(32)}"
        self.handlers: set[asyncio.Task[web.Response]] = set()
        self.failure: Exception | None = None

    def close(self) -> None:
        self._open = False
        for handler in self.handlers:
            handler.cancel()

    async def handle(self, request: web.BaseRequest) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self.key}".encode()) or not self._open:
            return _refusal(401, "invalid_api_key", "Send the episode's key: 'Authorization: Bearer KEY'.")
        route = (request.method, request.path)
        if route == ("GET", f"{self.root}/models"):
            return web.json_response(openai_format.models())
        if route != ("POST", f"{self.root}/chat/completions"):
            return _refusal(404, "not_found", "Only POST /chat/completions and GET /models are served.")
        # A task of our own, which a disconnect cancels through this one, and the episode's end directly.
        handler = asyncio.create_task(self._complete(request.clone(client_max_size=_MAX_BODY_BYTES)))
        self.handlers.add(handler)
        handler.add_done_callback(self.handlers.discard)
        return await handler

    async def _complete(self, request: web.BaseRequest) -> web.Response:
        try:
            body = json.loads(await request.read())
            question = openai_format.read_request(body)
        except (ValueError, RecursionError) as error:
            return _refusal(400, "invalid_request", f"The request cannot be served: {error}")
        try:
            turn = await self._ask(
                question.messages, question.tools, max_tokens=question.max_tokens, stop=question.stop
            )
        except ValueError as error:
            return _refusal(400, "invalid_request", str(error))
        except LimitReached as limit:
            return _refusal(400, "episode_limit", f"The episode is over: it reached its limit ({limit}).")
        except Exception as error:
            self.failure = self.failure or error
            return _refusal(500, "generation_failed", f"The policy could not answer: {describe(error)}")
        return _stream(turn, body) if body.get("stream") else _whole(turn, body)


def _whole(turn: Turn, body: openai_format.Json) -> web.Response:
    return web.json_response(openai_format.completion(turn, body))


def _stream(turn: Turn, body: openai_format.Json) -> web.Response:
    events = [*map(json.dumps, openai_format.chunks(turn, body)), "[DONE]"]
    stream = "".join(f"data: {each}\n\n" for each in events)
    return web.Response(text=stream, content_type="text/event-stream")


def _refusal(status: int, code: str, message: str) -> web.Response:
    headers = {"x-should-retry": "false"}  # OpenAI's clients obey it
    return web.json_response(openai_format.error(message, code), status=status, headers=headers)
