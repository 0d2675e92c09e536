"""One run at a time may write to a folder, and a run that was killed holds nobody up for long.

On a disk it is a file lock, which the system releases however the process ends. An object store has no
locks. There the holder rewrites the file as a heartbeat, so one that stays the same is stale.
"""

import fcntl
import itertools
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlhf import storage
from rlhf.errors import InputError, RunError, describe

BEAT_SECONDS = 3.0
_MISSED_BEATS = 7
_FILE = ".lock"


@dataclass(frozen=True)
class RunLock:
    """The lock that lets only one run write to a folder."""

    folder: Path
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Holds the folder for the body, or raises if another run has it."""
        with ExitStack() as stack:
            try:
                storage.make_folder(self.folder)
                stack.enter_context(self._leased() if storage.is_url(self.folder) else self._locked())
            except BlockingIOError:
                raise InputError(
                    f"Another run is writing to {self.folder}. Choose another output_dir."
                ) from None
            except Exception as error:  # each object store has errors of its own
                cause = getattr(error, "strerror", None) or describe(error)
                raise InputError(
                    f"output_dir: cannot write to {self.folder} ({cause}). Choose another."
                ) from None
            yield

    def confirm(self) -> None:
        """Raises unless the lock is still this run's.

        A run that stalled may have been taken for dead, and some file systems lock only within a node.
        """
        if not self._is_ours():
            raise RunError(f"Another run has taken over {self.folder}, so this one stops without saving.")

    def _is_ours(self) -> bool:
        return self._read().startswith(self.token)

    def _read(self) -> str:
        with suppress(FileNotFoundError):
            return (self.folder / _FILE).read_text()
        return ""

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.folder / _FILE).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (self.folder / _FILE).write_text(self.token)
            yield

    @contextmanager
    def _leased(self) -> Iterator[None]:
        earlier = self._read()
        for _ in range(_MISSED_BEATS if earlier else 0):
            time.sleep(BEAT_SECONDS)
            if self._read() not in (earlier, ""):
                raise BlockingIOError
        (self.folder / _FILE).write_text(self.token)
        released = threading.Event()
        beating = threading.Thread(target=self._beat, args=(released,), daemon=True)
        beating.start()
        try:
            yield
        finally:
            released.set()
            beating.join(_MISSED_BEATS * BEAT_SECONDS)
            with suppress(Exception):  # the lease runs out by itself
                if self._is_ours():
                    (self.folder / _FILE).unlink()

    def _beat(self, released: threading.Event) -> None:
        for number in itertools.takewhile(lambda _: not released.wait(BEAT_SECONDS), itertools.count()):
            with suppress(Exception):  # the next beat may get through
                if self._is_ours():
                    (self.folder / _FILE).write_text(f"{self.token} {number}")


def check_visible(worker: object, lock: RunLock) -> None:
    """Checks in a learner that it sees the run's folder, since it writes and reads checkpoints itself."""
    with suppress(Exception):  # each object store has errors of its own
        lock.confirm()
        return
    raise InputError(
        f"output_dir: the node {socket.gethostname()} cannot see {lock.folder}. {storage.LASTING_OUTPUT}"
    )
