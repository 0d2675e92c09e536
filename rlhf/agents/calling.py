"""Calls a user's function, plain or async, without holding up other episodes."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Self

from rlhf.user_code import ending_forks


class OwnThread:
    """Runs plain functions one at a time on one thread, since a database or a browser may need that.

    It is a daemon, unlike a pool's threads, so that a function that hangs cannot keep a run from ending.
    """

    def __init__(self) -> None:
        self._work = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._latest: Future[Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._work.put(None)

    @property
    def is_busy(self) -> bool:
        return self._latest is not None and not self._latest.done()

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Awaits an async function here, and runs a plain one on this object's thread."""
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        if self._thread.ident is None:
            self._thread.start()
        future = self._latest = Future[Any]()
        future.set_running_or_notify_cancel()  # a thread cannot be cancelled
        self._work.put((partial(function, *args, **kwargs), future))
        result = await asyncio.wrap_future(future)
        return await result if inspect.isawaitable(result) else result

    def _serve(self) -> None:
        while (item := self._work.get()) is not None:
            work, future = item
            try:
                with ending_forks():
                    result = work()
                future.set_result(result)
            except (StopIteration, SystemExit, CancelledError) as error:
                # They are wrapped, since asyncio gives each a meaning of its own.
                future.set_exception(RuntimeError(f"{error!r} was raised"))
            except BaseException as error:
                future.set_exception(error)
