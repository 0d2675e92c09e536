"""Ctrl-C and SIGTERM. The first asks the loop to stop where it can save; the second ends the run at once."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from types import FrameType

from rlhf.errors import Interrupted


class StopRequested(Exception):
    """Raised only where the learner holds exactly the weights of the last finished step."""


class StopSignal:
    """Handles Ctrl-C and SIGTERM: the first abandons sampling or finishes the update, and saves."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._deadline: asyncio.Timeout | None = None  # of the work that may be abandoned

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Installs the handlers. Outside `deferred` there is nothing to save, so a signal ends the run."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Within the body, a signal asks the loop to save and stop instead of interrupting it."""
        self._loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            self._loop = None

    @contextlib.asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Surrounds work that changes no weights. A signal abandons it, and raises StopRequested."""
        if self.number is not None:
            raise StopRequested(self.number)
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except Exception:
            if self.number is None:
                raise
        finally:
            self._deadline = None
        if self.number is not None:
            raise StopRequested(self.number)

    def _handle(self, number: int, _: FrameType | None) -> None:
        first, self.number = self.number is None, number
        if not first or self._loop is None:
            raise Interrupted("Stopped. The same command goes on from the last checkpoint.", number)
        # Buffered output is not safe to use inside a signal handler.
        os.write(2, b"\nStopping and saving. Press Ctrl-C again to stop without saving.\n")
        self._loop.call_soon_threadsafe(self._abandon)

    def _abandon(self) -> None:
        if self._deadline is not None:
            self._deadline.reschedule(0)
