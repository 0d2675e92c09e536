"""What the suites share: random state of an episode's own, and early errors."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlhf.errors import InputError, Unavailable, describe

Step = tuple[str, float, bool, bool, dict[str, Any]]

_GLOBAL_RANDOM = threading.Lock()
_WAITING_SECONDS = 300
_TRIED: set[str] = set()


class OwnRandom:
    """An episode's own random state, for libraries that draw from the global generators."""

    def __init__(self, seed: int) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy = np.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes this episode's random state the global one for the body."""
        if not _GLOBAL_RANDOM.acquire(timeout=_WAITING_SECONDS):
            raise Unavailable(f"other episodes kept the suite busy for {_WAITING_SECONDS} seconds")
        self._swap()
        try:
            yield
        finally:
            self._swap()
            _GLOBAL_RANDOM.release()

    def _swap(self) -> None:
        python, numpy = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python, self._numpy = python, numpy


def try_once(reset: Callable[[int], object], what: str, config: dict[str, Any]) -> None:
    """Makes one task at start-up, since the libraries notice bad options only then."""
    if (key := f"{what} {config}") in _TRIED:
        return
    try:
        reset(0)
    except (InputError, Unavailable):
        raise
    except Exception as error:
        raise InputError(
            f"Cannot start {what} ({describe(error)}). Correct agent.options, or choose another."
        ) from None
    _TRIED.add(key)


def after_reasoning(reply: str) -> str:
    """The reply without its reasoning, from which a game would take a move that was only considered."""
    return reply.rpartition("</think>")[2].strip()
