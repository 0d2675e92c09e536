"""Runs a program on a sandbox service that speaks SandboxFusion's `/run_code` protocol."""

import asyncio
import json
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp

from rlhf.errors import Unavailable, describe
from rlhf.recipe.agent import SandboxSettings
from rlhf.sandbox.result import Result

_MAX_REQUESTS = 32
_SLACK_SECONDS = 20  # for the network and the service's own queue; the service times the program
_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


async def run(settings: SandboxSettings, code: str, stdin: str) -> Result:
    """Runs the code on the service at `settings.url`."""
    request = {
        "language": "python",
        "code": code.encode(errors="replace").decode(),
        "stdin": stdin,
        "run_timeout": settings.seconds,
        "memory_limit_MB": settings.memory_mib,
    }
    url = str(settings.url).rstrip("/").removesuffix("/run_code") + "/run_code"
    max_bytes = settings.output_kib << 10
    max_body = 6 * max_bytes + (1 << 20)  # JSON spends up to six bytes on one
    try:
        async with _slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_MAX_REQUESTS)):
            body = await _post(url, request, settings.seconds + _SLACK_SECONDS, max_body)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unavailable(f"the sandbox service did not answer: {describe(error)}") from None
    if len(body) > max_body and b'"run_result"' in body:
        return Result("", "", None, "output")
    try:
        return _read(json.loads(body), max_bytes)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Unavailable(f"the sandbox service's answer is not one of /run_code: {body[:200]!r}") from None


async def _post(url: str, request: dict[str, Any], seconds: float, max_body: int) -> bytes:
    timeout = aiohttp.ClientTimeout(total=seconds)
    async with aiohttp.request("POST", url, json=request, timeout=timeout, allow_redirects=False) as response:
        if response.status != 200:
            raise Unavailable(f"the sandbox service answered with HTTP status {response.status}")
        try:
            return await response.content.readexactly(max_body + 1)
        except asyncio.IncompleteReadError as shorter:
            return shorter.partial


def _read(answer: Any, max_bytes: int) -> Result:
    outcome = answer.get("run_result") or {}
    if answer["status"] == "SandboxError" or outcome["status"] not in ("Finished", "TimeLimitExceeded"):
        raise Unavailable(f"the sandbox service failed: {str(answer.get('message'))[-300:]}")
    stdout, stderr = ((outcome.get(name) or "").encode(errors="replace") for name in ("stdout", "stderr"))
    status = int(outcome["return_code"]) if outcome["status"] == "Finished" else None
    return Result.of(stdout, stderr, status, max_bytes)
