"""The clocks behind the `time/` metrics."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from rlhf.tracking.metrics import Metrics


class Stopwatch:
    """Times a step from the end of the one before it, and the phases inside it."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._phases: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Adds the body's time to that phase."""
        start = time.perf_counter()
        yield
        self._phases[f"time/{name}"] += time.perf_counter() - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For evaluation and saving, which belong to no step."""
        start = time.perf_counter()
        yield
        self._start += time.perf_counter() - start

    def lap(self) -> Metrics:
        """The times since the last lap, as metrics."""
        now = time.perf_counter()
        times = {"time/step": now - self._start, **self._phases}
        self._start = now
        self._phases.clear()
        return times


class BusyTimes:
    """For how long work of each kind has been under way. Calls that overlap count once."""

    def __init__(self) -> None:
        self._open, self._seconds, self._since = Counter[str](), defaultdict[str, float](float), 0.0

    @contextmanager
    def busy(self, *names: str) -> Iterator[None]:
        """Counts the body's time under each of these metrics."""
        self._advance()
        self._open.update(names)
        try:
            yield
        finally:
            self._advance()
            self._open -= Counter(names)

    def lap(self) -> Metrics:
        """The times since the last lap."""
        self._advance()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)

    def _advance(self) -> None:
        now = time.perf_counter()
        for name in self._open:
            self._seconds[name] += now - self._since
        self._since = now
