"""Calls a reward function in this process, so that `breakpoint()` works in it under `--local`."""

import asyncio
import copy
import inspect
import signal
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Coroutine
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from rlhf.concurrency import loop_hidden
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.call import Call, Score
from rlhf.rewards.failures import Exhausted, failure_of, too_late
from rlhf.rewards.functions import RewardFunction
from rlhf.user_code import file_of, running

Result = TypeVar("Result")


class _Late(BaseException):
    """Not an Exception, so that a function that catches everything cannot turn it into a score."""


class InlineCaller:
    """Calls a reward function, one call at a time. It needs the main thread, where alarms arrive."""

    def __init__(self, settings: RewardSettings, function: RewardFunction) -> None:
        self._settings = settings
        self._function, self._file = function, file_of(settings.code)
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    async def call(self, call: Call) -> list[Score]:
        # A copy, so that a function that edits its row changes no later call.
        return await _outside_the_loop(partial(self._call_with_alarm, copy.deepcopy(call)))

    async def close(self) -> None:
        await _outside_the_loop(self._runner.close)

    def _call_with_alarm(self, call: Call) -> list[Score]:
        seconds, previous = self._settings.timeout_seconds, signal.signal(signal.SIGALRM, self._on_alarm)
        try:
            # The alarm repeats, in case a bare `except:` swallows it.
            signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)
            try:
                with running(self._file):
                    result = self._function(*call.args, **call.kwargs)
                    return call.read(self._await(result) if inspect.iscoroutine(result) else result)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, previous)
        except _Late:
            raise Exhausted(too_late(seconds)) from None
        except (BdbQuit, KeyboardInterrupt):
            raise
        except BaseException as error:  # SystemExit, CancelledError and some libraries' timeouts too
            raise failure_of(error, self._file) from None

    def _await(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        loop = self._runner.get_loop()
        task = loop.create_task(coroutine)
        try:
            return loop.run_until_complete(task)
        finally:
            task.cancel()

    def _on_alarm(self, _: int, frame: FrameType | None) -> None:
        if any(caller.f_globals.get("__name__") == "bdb" for caller, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 0)  # a person at the debugger's prompt has no deadline
        else:
            raise _Late


async def _outside_the_loop(work: Callable[[], Result]) -> Result:
    """Runs `work` between tasks with the controller's event loop hidden, so that it may run its own."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[Result] = loop.create_future()

    def run() -> None:
        if outcome.cancelled():
            return
        try:
            with loop_hidden():
                result = work()
            outcome.set_result(result)
        except Exception as error:
            outcome.set_exception(error)

    loop.call_soon(run)
    return await outcome
