"""Posts JSON to a server that a recipe names, with a deadline, and keeps its key out of errors."""

import asyncio
import io
import json
import os
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rlhf.errors import InputError, describe
from rlhf.rewards import failures
from rlhf.rewards.failures import Overdue, ReplyFailure, RewardFailure, TransientError

if TYPE_CHECKING:
    import aiohttp

_MAX_BYTES = 8 << 20
_LONGEST_PAUSE_SECONDS = 60
_SHORTEST_KEY = 8
_CHAT_PATH = "/chat/completions"


def read_key(variable: str | None, owner: str) -> str | None:
    """Reads a server's API key from the variable that the recipe names."""
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(
            f"{owner} reads its key from {variable}, which "
            f"{'holds more than a key' if key else 'is not set'}. Export the key where the run starts."
        )
    return key


def chat_url(base: str) -> str:
    """Where an OpenAI-compatible API takes chat completions."""
    parts = urlsplit(base)
    return parts._replace(path=parts.path.rstrip("/").removesuffix(_CHAT_PATH) + _CHAT_PATH).geturl()


class JsonServer:
    """One address that takes and gives JSON."""

    def __init__(self, url: str, key: str | None, seconds: float) -> None:
        self._url, self._key, self._seconds = url, key, seconds
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        """Ends its connections."""
        if self._session is not None:
            await self._session.close()

    async def post(self, body: dict[str, Any]) -> Any:
        """Posts the body and returns the answer. Raises a RewardFailure whose kind says if it may pass."""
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
                failures.deadline(self._seconds),
                self._session.post(self._url, data=io.BytesIO(body), allow_redirects=False) as response,
            ):
                await response.content.readexactly(_MAX_BYTES)
        except asyncio.IncompleteReadError as whole:
            text = self._without_key(whole.partial.decode(errors="replace"))
            return response.status, response.headers.get("Retry-After", ""), text
        except TimeoutError:
            raise Overdue(failures.too_late(self._seconds)) from None
        except aiohttp.ClientError as error:
            lasts = isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL)
            cause = f"got no answer from its server ({self._without_key(describe(error))})"
            raise (RewardFailure if lasts else TransientError)(cause) from None
        raise RewardFailure(f"got an answer of more than {_MAX_BYTES >> 20} MiB")

    def _without_key(self, text: str) -> str:
        """Masks the key, unless it is a short placeholder such as EMPTY, which any answer could hold."""
        return text.replace(self._key, "KEY") if self._key and len(self._key) >= _SHORTEST_KEY else text
