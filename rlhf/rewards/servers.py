"""Asks a server for a reward: one that speaks OpenRLHF's protocol, or a judge behind OpenAI's."""

import asyncio
import io
import json
import os
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rlhf.errors import InputError, describe
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards import failures
from rlhf.rewards.call import Call, Score
from rlhf.rewards.failures import Overdue, ReplyFailure, RewardFailure, TransientError
from rlhf.rewards.judge import Question, Ranking

if TYPE_CHECKING:
    import aiohttp

_MAX_BYTES = 8 << 20
_LONGEST_PAUSE_SECONDS = 60
_SHORTEST_KEY = 8
_CHAT_PATH = "/chat/completions"


def read_key(settings: RewardSettings) -> str | None:
    """Reads a server's API key from the variable that the recipe names."""
    if settings.api_key_env is None:
        return None
    key = os.environ.get(settings.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(
            f"The reward '{settings.title}' reads its key from {settings.api_key_env}, which "
            f"{'holds more than a key' if key else 'is not set'}. Export the key where the run starts."
        )
    return key


class ServerCaller:
    """A request needs no process of its own, since closing its connection ends it."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings, self._key, self._url = settings, read_key(settings), str(settings.url)
        if settings.judge:
            parts = urlsplit(self._url)
            path = parts.path.rstrip("/").removesuffix(_CHAT_PATH) + _CHAT_PATH
            self._url = parts._replace(path=path).geturl()
        self._slots = asyncio.Semaphore(settings.max_concurrent)
        self._session: aiohttp.ClientSession | None = None

    async def call(self, call: Call) -> list[Score]:
        async with self._slots:
            if self._settings.rank:
                ranking = Ranking.of(self._settings, call.kwargs)
                return call.read(
                    [0.5] if call.count == 1 else ranking.rewards(await self._post(ranking.request))
                )
            if self._settings.judge:
                question = Question.of(self._settings, call.kwargs)
                return call.read(question.reward(await self._post(question.request)))
            body = {"query" if name == "queries" else name: each for name, each in call.kwargs.items()}
            answer = await self._post(body)
        scores = call.read(answer)
        if scores[0].value is None and scores[0].failure is None:  # in this protocol, null is a failure
            raise RewardFailure("got null from its server")
        return scores

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    async def _post(self, body: dict[str, Any]) -> Any:
        status, pause, text = await self._exchange(json.dumps(body, default=str).encode())
        if status == 429:  # while keeping its slot, so that those behind it slow down too
            seconds = int(pause) if pause.isdecimal() else failures.FIRST_PAUSE_SECONDS
            await asyncio.sleep(min(seconds, _LONGEST_PAUSE_SECONDS))
        if status in (401, 403):  # such an answer often quotes a part of the key
            raise RewardFailure(f"got HTTP status {status}. Check the key that 'api_key_env' names")
        if not 200 <= status < 300:
            lasting = ReplyFailure if status in (400, 413, 422) else RewardFailure  # as for too long a text
            kind = TransientError if failures.is_transient_status(status) else lasting
            raise kind(f"got HTTP status {status}: {text[:200]!r}")
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise RewardFailure(f"got {text[:200]!r}, which is not JSON") from None

    async def _exchange(self, body: bytes) -> tuple[int, str, str]:
        """The status, the Retry-After header and the text."""
        import aiohttp

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        )
        try:
            async with (
                failures.deadline(self._settings.timeout_seconds),
                self._session.post(self._url, data=io.BytesIO(body), allow_redirects=False) as response,
            ):
                await response.content.readexactly(_MAX_BYTES)
        except asyncio.IncompleteReadError as whole:
            text = self._without_key(whole.partial.decode(errors="replace"))
            return response.status, response.headers.get("Retry-After", ""), text
        except TimeoutError:
            raise Overdue(failures.too_late(self._settings.timeout_seconds)) from None
        except aiohttp.ClientError as error:
            lasts = isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL)
            cause = f"got no answer from its server ({self._without_key(describe(error))})"
            raise (RewardFailure if lasts else TransientError)(cause) from None
        raise RewardFailure(f"got an answer of more than {_MAX_BYTES >> 20} MiB")

    def _without_key(self, text: str) -> str:
        """A short one, such as EMPTY, stands in for a key. It could be a part of any answer."""
        return text.replace(self._key, "KEY") if self._key and len(self._key) >= _SHORTEST_KEY else text
