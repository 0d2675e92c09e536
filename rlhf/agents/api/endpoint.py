"""A server on loopback for one episode, with the chat APIs of OpenAI and Anthropic.

Each episode has a server of its own. That costs one socket, and nothing of an episode outlives it.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from aiohttp import web

from rlhf.agents.api.anthropic_messages import Messages
from rlhf.agents.api.chat_completions import ChatCompletions, models
from rlhf.agents.api.responses import Responses
from rlhf.agents.turn import LimitReached, Question, Turn
from rlhf.errors import describe

Api = ChatCompletions | Responses | Messages
_MAX_BODY_BYTES = 64 * 2**20
_CLOSING_SECONDS = 0.1


@asynccontextmanager
async def serving(chat: Callable[[Question], Awaitable[Turn]]) -> AsyncIterator[tuple[str, str]]:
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
    def __init__(self, chat: Callable[[Question], Awaitable[Turn]]) -> None:
        self._ask, self._open = chat, True
        self.root = f"/{secrets.token_hex(8)}/v1"  # the system may give the port to a later episode
        self.key = f"sk-{secrets.token_urlsafe(32)}"
        self.handlers: set[asyncio.Task[web.Response]] = set()
        self.failure: Exception | None = None
        apis: dict[str, Api] = {
            "chat/completions": ChatCompletions(),
            "responses": Responses(),
            "messages": Messages(),
        }
        self._apis = {f"{self.root}/{path}": api for path, api in apis.items()}

    def close(self) -> None:
        self._open = False
        for handler in self.handlers:
            handler.cancel()

    async def handle(self, request: web.BaseRequest) -> web.Response:
        api = self._apis.get(request.path, ChatCompletions())
        if not self._open or not self._has_key(request):
            return _refusal(
                api, 401, "invalid_api_key", "Send the episode's key: 'Authorization: Bearer KEY'."
            )
        if (request.method, request.path) == ("GET", f"{self.root}/models"):
            return web.json_response(models())
        if request.method != "POST" or request.path not in self._apis:
            served = "POST /chat/completions, /responses and /messages, and GET /models"
            return _refusal(api, 404, "not_found", f"Only {served} are served.")
        # A task of our own, which a disconnect cancels through this one, and the episode's end directly.
        handler = asyncio.create_task(self._complete(api, request.clone(client_max_size=_MAX_BODY_BYTES)))
        self.handlers.add(handler)
        handler.add_done_callback(self.handlers.discard)
        return await handler

    def _has_key(self, request: web.BaseRequest) -> bool:
        keys = (
            request.headers.get("Authorization", "").removeprefix("Bearer "),
            request.headers.get("x-api-key", ""),
        )
        return any(secrets.compare_digest(each.encode(errors="replace"), self.key.encode()) for each in keys)

    async def _complete(self, api: Api, request: web.BaseRequest) -> web.Response:
        try:
            if not isinstance(body := json.loads(await request.read()), dict):
                raise ValueError("The body should be a JSON object.")
            question = api.question(body)
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
            reason = (
                error if isinstance(error, ValueError) else f"a field has the wrong form ({describe(error)})"
            )
            return _refusal(api, 400, "invalid_request", f"The request cannot be served: {reason}")
        train = request.headers.get("X-RLHF-Train", "true").lower() not in ("false", "0", "no")
        try:
            turn = await self._ask(replace(question, role=request.headers.get("X-RLHF-Role"), train=train))
        except ValueError as error:
            return _refusal(api, 400, "invalid_request", str(error))
        except LimitReached as limit:
            return _refusal(
                api, 400, "episode_limit", f"The episode is over: it reached its limit ({limit})."
            )
        except Exception as error:
            self.failure = self.failure or error
            return _refusal(api, 500, "generation_failed", f"The policy could not answer: {describe(error)}")
        if not body.get("stream"):
            return web.json_response(api.response(turn, body))
        stream = "".join(f"{event}\n\n" for event in api.events(turn, body))
        return web.Response(text=stream, content_type="text/event-stream")


def _refusal(api: Api, status: int, code: str, message: str) -> web.Response:
    headers = {"x-should-retry": "false"}  # OpenAI's and Anthropic's clients obey it
    return web.json_response(api.error(message, code), status=status, headers=headers)
