"""How a reward fails, how long it is waited for, and which failures earn another attempt."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from rlhf.errors import causes, is_outage
from rlhf.user_code import explain

Result = TypeVar("Result")

FIRST_PAUSE_SECONDS = 1.0  # it doubles with each attempt
_TICKS = 10


class RewardFailure(Exception):
    """A reward gave no usable value. The message follows the reward's name."""


class ReplyFailure(RewardFailure):
    """A failure that the reply may have caused. Any other kind is the infrastructure's."""


class Exhausted(ReplyFailure):
    """The check ran out of time, stack or memory."""


class TransientError(RewardFailure):
    """A failure that may be gone in a moment, so the call is tried again."""

    attempts = 5


class Overdue(TransientError):
    """A reward server did not answer in time."""

    attempts = 2  # each costs a whole deadline


def too_late(seconds: float) -> str:
    """The message for a reward that missed its deadline."""
    return f"took longer than {seconds:g} s (timeout_seconds)"


def is_transient_status(status: object) -> bool:
    """Whether an HTTP status may be gone on another attempt."""
    return isinstance(status, int) and (status in (408, 429) or 500 <= status < 600)


def failure_of(error: BaseException, file: Path | None) -> RewardFailure:
    """Turns what a reward function raised into the right kind of RewardFailure."""
    if isinstance(error, RewardFailure):
        return error
    lasting = Exhausted if isinstance(error, RecursionError | MemoryError) else ReplyFailure
    return (TransientError if is_transient(error) else lasting)(f"raised {explain(error, file)}")


def is_transient(error: BaseException) -> bool:
    """Whether the error is an outage, or carries an HTTP status that may pass."""
    # HTTP clients differ in where they keep the status.
    holders = [holder for each in causes(error) for holder in (each, getattr(each, "response", None))]
    statuses = (getattr(each, name, None) for each in holders for name in ("status", "status_code"))
    return is_outage(error) or any(map(is_transient_status, statuses))


async def with_retries(attempt: Callable[[], Awaitable[Result]]) -> Result:
    """Repeats an attempt after transient failures, with pauses that double."""
    made = 0
    while True:
        made += 1
        try:
            return await attempt()
        except TransientError as failure:
            if made >= failure.attempts:
                raise RewardFailure(f"{failure}, on attempt {made}") from None
        await asyncio.sleep(FIRST_PAUSE_SECONDS * 2 ** (made - 1))


@asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but counted in ticks.

    While the controller is busy, an answer that came in time lies unread. However long that lasts,
    it uses up one tick.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _TICKS, tick, left - 1)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds / _TICKS, tick, _TICKS - 1)
        try:
            yield
        finally:
            timer.cancel()
