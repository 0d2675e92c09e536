"""The ways a command ends early. Each message names the cause and the fix."""

import difflib
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rlhf.masking import masked


class _Masked(Exception):
    def __str__(self) -> str:
        return masked(super().__str__())


class InputError(_Masked):
    """A mistake in the recipe, the data or the user's code. Exit status 2."""


class RunError(_Masked):
    """A run that started and could not go on. Exit status 1."""


class Unsound(RunError):
    """A worker has found that its own state is wrong. On Ray it is replaced, like one that died."""


class Unhealthy(RunError):
    """A run has gone wrong. It is raised between steps, so what was learnt until then can be saved."""


class Unavailable(Exception):
    """Raised by a tool, an environment or a reward for a failure that the model did not cause."""


class Interrupted(KeyboardInterrupt):
    """A run stopped by a signal. Exit status 128 plus the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else all of them."""
    names = sorted(known)
    spellings = {each.lower(): each for each in names}
    if close := difflib.get_close_matches(name.lower(), spellings, n=1):
        return f"Did you mean '{spellings[close[0]]}'?"
    return f"Choose from: {', '.join(names)}."


def describe(error: BaseException) -> str:
    """An exception's type and message, with known secrets masked."""
    return masked(f"{type(error).__name__}: {error}") if str(error) else type(error).__name__


def causes(error: BaseException) -> list[BaseException]:
    """The error and those that led to it. HTTP clients wrap the socket's error in types of their own."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def is_outage(error: BaseException) -> bool:
    """Whether a connection or a service failed, which no reply of the policy's is to blame for."""
    return any(isinstance(each, Unavailable | ConnectionError | socket.gaierror) for each in causes(error))


@contextmanager
def reporting_damage(name: str, folder: object) -> Iterator[None]:
    """Around the reading of a method's files, whose formats each have errors of their own."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The files of {name} in {folder} are damaged ({describe(error)}). Restore them."
        ) from error
