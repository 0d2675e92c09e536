"""The ways a command ends early. Each message names the cause and the fix."""

import asyncio
import difflib
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


class InputError(Exception):
    """A mistake in the recipe, the data or the user's code. Exit status 2."""


class RunError(Exception):
    """A run that started and could not go on. Exit status 1."""


class Unsound(RunError):
    """A worker has found that its own state is wrong. On Ray it is replaced, like one that died."""


class Unavailable(Exception):
    """Raised by a tool for a failure that the model did not cause. The episode is removed and counted."""


class Interrupted(KeyboardInterrupt):
    """A run stopped by a signal. Exit status 128 plus the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextmanager
def first_error() -> Iterator[None]:
    """Around a task group, whose first failure is the cause that callers expect."""
    try:
        yield
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def all_of(work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """As `asyncio.gather`, but the first failure cancels the rest."""
    with first_error():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else all of them."""
    names = sorted(known)
    spellings = {each.lower(): each for each in names}
    if close := difflib.get_close_matches(name.lower(), spellings, n=1):
        return f"Did you mean '{spellings[close[0]]}'?"
    return f"Choose from: {', '.join(names)}."


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
