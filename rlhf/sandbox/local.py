"""Runs a program on this machine, and watches its time and its output."""

import asyncio
import contextlib
import os
import selectors
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO

from rlhf.errors import Unavailable, describe
from rlhf.recipe.agent import SandboxSettings
from rlhf.sandbox import bubblewrap
from rlhf.sandbox.result import Result

# Time is measured on the clock, so each program gets a core. The others wait, at no cost to them.
MAX_RUNNING = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_WATCHERS = ThreadPoolExecutor(MAX_RUNNING, "sandbox")
_START_SECONDS = 20
_STOP_SECONDS = 2
_SUPERVISOR = Path(__file__).with_name("supervisor.py").read_text()
ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "PYTHONHASHSEED": "0",  # the same code earns the same reward
    # Thread pools and their arenas would use up the limits on processes and address space.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}


async def run(settings: SandboxSettings, code: str, stdin: str) -> Result:
    """Runs the code in a sandbox on this machine. Cancelling ends the program."""
    program = _Program(settings)
    job = _WATCHERS.submit(program.run, code, stdin)
    try:
        return await asyncio.wrap_future(job)
    except asyncio.CancelledError:
        program.stop()
        if not job.cancel():
            with contextlib.suppress(Unavailable):
                await asyncio.wrap_future(job)
        raise
    except OSError as error:
        raise Unavailable(f"the sandbox did not start: {describe(error)}") from None


class _Program:
    def __init__(self, settings: SandboxSettings) -> None:
        self._settings = settings
        self._channel: socket.socket | None = None  # made when it starts, so a queue holds no files
        self._stopped = False

    def stop(self) -> None:
        """From any thread. The supervisor sees its socket close, and ends."""
        self._stopped = True
        if self._channel:
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_WR)

    def run(self, code: str, stdin: str) -> Result:
        with contextlib.ExitStack() as stack:
            self._channel, far_end = map(stack.enter_context, socket.socketpair())
            if self._stopped:
                self.stop()
            folder = bubblewrap.SCRATCH
            if self._settings.run_without_sandbox:
                folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            source, feed = (_file_of(text, stack) for text in (code, stdin))
            passed = far_end.fileno(), source.fileno()
            process = Popen(
                self._command(passed),
                stdin=feed,
                stdout=PIPE,
                stderr=PIPE,
                pass_fds=passed,
                cwd=folder,
                env=ENVIRONMENT | {"HOME": folder, "TMPDIR": folder},
                start_new_session=True,  # no terminal to type into, and a group to end
            )
            with process:
                try:
                    far_end.close()
                    return self._watch(process, self._channel)
                finally:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)

    def _command(self, descriptors: tuple[int, int]) -> list[str]:
        memory_bytes = self._settings.memory_mib << 20
        return [
            *(() if self._settings.run_without_sandbox else bubblewrap.command(memory_bytes)),
            *(str(bubblewrap.INTERPRETER), "-SPBu", "-Xutf8", "-c", _SUPERVISOR),
            *map(str, (*descriptors, memory_bytes, self._settings.processes)),
            *bubblewrap.package_folders(),
        ]

    def _watch(self, process: Popen[bytes], channel: socket.socket) -> Result:
        """Reads until the streams close, which bubblewrap does after the last process inside has gone."""
        assert process.stdout is not None and process.stderr is not None
        max_bytes = self._settings.output_kib << 10
        stdout, stderr, report = bytearray(), bytearray(), bytearray()
        deadline, started = time.monotonic() + _START_SECONDS, False
        with selectors.DefaultSelector() as streams:
            streams.register(process.stdout, selectors.EVENT_READ, stdout)
            streams.register(process.stderr, selectors.EVENT_READ, stderr)
            streams.register(channel, selectors.EVENT_READ, report)
            while streams.get_map():
                for key, _ in streams.select(deadline - time.monotonic()):
                    if not (chunk := os.read(key.fd, 1 << 16)):
                        streams.unregister(key.fd)
                    elif len(key.data) <= max_bytes:
                        key.data.extend(chunk)
                now = time.monotonic()
                if report and not started:
                    deadline, started = now + self._settings.seconds, True
                over = report.count(b"\n") > 1 or len(stdout) + len(stderr) > max_bytes
                if self._stopped and now >= deadline:
                    break
                if over or self._stopped or now >= deadline:
                    deadline = min(deadline, now + _STOP_SECONDS) if self._stopped else now + _STOP_SECONDS
                    self.stop()
        first, _, status = bytes(report).strip().partition(b"\n")
        if first != b"started":
            reason = stderr.decode(errors="replace").strip()[-300:] or "it gave no reason"
            raise Unavailable(f"the sandbox did not start: {reason}")
        if not status and not self._stopped:
            raise Unavailable("the sandbox was killed while its program ran. Is the machine out of memory?")
        return Result.of(bytes(stdout), bytes(stderr), int(status) if status else None, max_bytes)


def _file_of(text: str, stack: contextlib.ExitStack) -> IO[bytes]:
    """Unlike a pipe it needs no feeding, and another user can open it again as /dev/stdin."""
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(text.encode(errors="replace"))
    file.seek(0)
    os.fchmod(file.fileno(), 0o444)
    return file
