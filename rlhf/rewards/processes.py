"""Calls a reward function in processes of its own, where a hang can be killed."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from typing import Any

from rlhf.errors import describe
from rlhf.masking import known_secrets
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.call import Call, Score
from rlhf.rewards.failures import Exhausted, RewardFailure, deadline, too_late
from rlhf.rewards.worker import HEADER_BYTES, frame

_START_SECONDS = 300
_START_ATTEMPTS = 3
_COMMAND = (sys.executable, "-P", "-m", "rlhf.rewards.worker")


class _Lost(Exception):
    """The process died, or was killed for being late."""


class ProcessCaller:
    """Calls a reward function in a pool of processes, where a hang can be killed."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        # Waiting for a slot comes before the deadline starts, and so does starting a process.
        self._slots = asyncio.Semaphore(settings.max_concurrent)
        self._idle: list[Process] = []
        self._running: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    async def call(self, call: Call) -> list[Score]:
        await self._slots.acquire()
        # A call that is cancelled runs to its end, since a new process may take far longer to start.
        running = asyncio.create_task(self._call_at_most_twice(call))
        self._running.add(running)
        running.add_done_callback(self._release_slot)
        result = await asyncio.shield(running)
        if isinstance(result, RewardFailure):
            raise result
        return result

    async def close(self) -> None:
        self._is_closed = True
        for running in self._running:
            running.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        while process := self._take_idle():
            await _kill(process)

    def _release_slot(self, running: asyncio.Task[Any]) -> None:
        self._running.remove(running)
        self._slots.release()

    async def _call_at_most_twice(self, call: Call) -> list[Score] | RewardFailure:
        causes: list[str] = []
        while len(causes) < 2:
            # Whatever ended the first process may have ended the idle ones too.
            process = (None if causes else self._take_idle()) or await self._start()
            if isinstance(process, RewardFailure):
                return process
            try:
                result = await _exchange(process, call, self._settings.timeout_seconds)
            except _Lost as lost:
                causes.append(str(lost))
            else:
                self._idle.append(process)
                return result
        return Exhausted(f"{causes[0]}, twice" if causes[0] == causes[1] else ", and then ".join(causes))

    def _take_idle(self) -> Process | None:
        self._idle = [process for process in self._idle if process.returncode is None]
        return self._idle.pop() if self._idle else None

    async def _start(self) -> Process | RewardFailure:
        if self._is_closed:
            return RewardFailure("was called after the run had ended")
        for _ in range(_START_ATTEMPTS):
            try:
                # In its own session it misses the terminal's Ctrl-C, and its children can be ended with it.
                process = await asyncio.create_subprocess_exec(
                    *_COMMAND, stdin=PIPE, stdout=PIPE, start_new_session=True
                )
                greeting = self._settings, sys.path, known_secrets()
                failure = await _exchange(process, greeting, _START_SECONDS)
            except (_Lost, OSError) as error:
                cause = str(error) if isinstance(error, _Lost) else describe(error)
                continue
            if failure:
                await _kill(process)
            return failure or process
        return RewardFailure(f"failed to start {_START_ATTEMPTS} times: {cause}")


async def _exchange(process: Process, message: Any, seconds: float) -> Any:
    assert process.stdin is not None and process.stdout is not None
    try:
        async with deadline(seconds):
            process.stdin.write(frame(message))
            await process.stdin.drain()
            size = int.from_bytes(await process.stdout.readexactly(HEADER_BYTES))
            return pickle.loads(await process.stdout.readexactly(size))
    except BaseException as error:
        await _kill(process)
        if not isinstance(error, TimeoutError | asyncio.IncompleteReadError | ConnectionError):
            raise
        if isinstance(error, TimeoutError) or process.returncode == -signal.SIGALRM:
            raise _Lost(too_late(seconds)) from None
        raise _Lost(f"ended its process with status {process.returncode}") from None


async def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(10):
            await process.wait()
