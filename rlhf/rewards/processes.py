"""Calls a reward function in processes of its own, where a hang can be killed."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from typing import Any

from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.functions import RewardFailure
from rlhf.rewards.worker import HEADER_BYTES, frame

_START_SECONDS = 300


class ProcessCaller:
    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        # Waiting for a turn comes before the deadline starts, and so does starting a process.
        self._turns = asyncio.Semaphore(settings.workers)
        self._idle: list[Process] = []

    async def call(self, arguments: dict[str, Any]) -> float | None:
        async with self._turns:
            process = self._idle.pop() if self._idle else await self._start()
            result = await self._exchange(process, arguments, self._settings.timeout_seconds)
            self._idle.append(process)
        if isinstance(result, RewardFailure):
            raise result
        return result

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())

    async def _start(self) -> Process:
        # In a session of its own it misses the terminal's Ctrl-C, and its children can be ended with it.
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", "rlhf.rewards.worker", stdin=PIPE, stdout=PIPE, start_new_session=True
        )
        if failure := await self._exchange(process, (self._settings, sys.path), _START_SECONDS):
            await _kill(process)
            raise failure
        return process

    async def _exchange(self, process: Process, message: Any, seconds: float) -> Any:
        assert process.stdin is not None and process.stdout is not None
        try:
            async with asyncio.timeout(seconds):
                process.stdin.write(frame(message))
                await process.stdin.drain()
                size = int.from_bytes(await process.stdout.readexactly(HEADER_BYTES))
                return pickle.loads(await process.stdout.readexactly(size))
        except BaseException as error:
            await _kill(process)
            if isinstance(error, TimeoutError):
                raise RewardFailure(f"took longer than {seconds:g} s (timeout_seconds)") from None
            if isinstance(error, asyncio.IncompleteReadError | ConnectionError):
                raise RewardFailure(f"ended its process with status {process.returncode}") from None
            raise


async def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), timeout=10)
