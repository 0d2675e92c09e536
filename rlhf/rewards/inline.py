"""Calls a reward function in this process, so that `breakpoint()` works in it under `--local`."""

import asyncio
import copy
import inspect
import signal
import traceback
from bdb import BdbQuit
from types import FrameType
from typing import Any

from rlhf.recipe.schema import RewardSettings
from rlhf.rewards.functions import RewardFailure, checked_value, explain, load_function, source_file


class _Late(BaseException):
    """Not an Exception, so that a function that catches everything cannot turn it into a score."""


class InlineCaller:
    """Needs the main thread, where alarms arrive."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._function = load_function(settings)
        self._turns = asyncio.Semaphore(settings.workers)

    async def call(self, arguments: dict[str, Any]) -> float | None:
        seconds = self._settings.timeout_seconds
        try:
            async with self._turns:
                # A copy, as in a process of its own: a function that edits its row changes no later call.
                result = self._call_with_alarm(copy.deepcopy(arguments))
                if inspect.iscoroutine(result):
                    result = await asyncio.wait_for(result, seconds)
            return checked_value(result)
        except (_Late, TimeoutError):
            raise RewardFailure(f"took longer than {seconds:g} s (timeout_seconds)") from None
        except (RewardFailure, BdbQuit):
            raise
        except (Exception, SystemExit) as error:
            raise RewardFailure(f"raised {explain(error, source_file(self._settings))}") from None

    async def close(self) -> None:
        """There is no process to end."""

    def _call_with_alarm(self, arguments: dict[str, Any]) -> Any:
        previous = signal.signal(signal.SIGALRM, self._on_alarm)
        # The alarm repeats, in case a bare `except:` swallows it.
        signal.setitimer(signal.ITIMER_REAL, self._settings.timeout_seconds, 1.0)
        try:
            return self._function(**arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)

    def _on_alarm(self, _: int, frame: FrameType | None) -> None:
        if any(caller.f_globals.get("__name__") == "bdb" for caller, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 0)  # a person at the debugger's prompt has no deadline
        else:
            raise _Late
