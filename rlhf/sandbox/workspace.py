"""A folder with a shell, for one episode. All that it needs of a container is to run a command in it."""

import asyncio
import io
import json
import re
import secrets
import shlex
import tarfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol, Self
from weakref import WeakKeyDictionary

from rlhf.errors import InputError, Unavailable
from rlhf.recipe.agent import WorkspaceSettings
from rlhf.sandbox.container import Bubblewrap
from rlhf.sandbox.local import MAX_RUNNING
from rlhf.sandbox.task_files import python_tests, removal_of_hooks, settings_among
from rlhf.user_code import load_named

_SETUP_SECONDS = 120  # for our own commands
_HARNESS = Path(__file__).with_name("hidden_tests.py").read_text()
_SHELL = """set -a; . /tmp/.shell 2>/dev/null
trap '{ export -p; declare -f; printf "cd %q\\n" "$PWD"; } 2>/dev/null >/tmp/.shell' EXIT
eval "$(cat)"
"""
_PROCESSES = "for p in /proc/[0-9]*; do [ $p = /proc/$$ ] || echo $p; done"
_testing: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


class Container(Protocol):
    """What `workspace.service` has to offer. Its own failures are raised as Unavailable."""

    async def run(
        self, command: str, stdin: bytes, seconds: float, max_bytes: int
    ) -> tuple[int | None, bytes]:
        """Runs bash in the project's folder. Gives the status, or None at a limit, and the output."""

    async def close(self) -> None:
        """Ends every process, and removes every file. It may be called twice."""


class _SetupFailed(Unavailable):
    """A command of ours failed in a container that works."""


class Workspace:
    """A container that holds a task's files."""

    def __init__(self, settings: WorkspaceSettings, container: Container) -> None:
        self._settings, self._container, self._processes = settings, container, set[bytes]()
        self._max_output, self._max_disk = settings.output_kib << 10, settings.disk_mib << 20

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: WorkspaceSettings) -> AsyncIterator[Self]:
        """Opens an empty workspace, and removes it whatever happens."""
        service = settings.service and load_named(settings.service, "workspace service")
        workspace = cls(settings, service(**settings.options) if service else Bubblewrap(settings))
        try:
            workspace._processes = {*(await workspace._run_setup(_PROCESSES)).split()}
            yield workspace
        finally:
            await asyncio.shield(workspace.close())

    async def close(self) -> None:
        """Removes the container."""
        await self._container.close()

    async def put(self, files: dict[str, str]) -> None:
        """Writes files of the task's, in the place of any that are there."""
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            for path, text in files.items():
                entry, data = tarfile.TarInfo(path), text.encode(errors="replace")
                entry.size, entry.mode = len(data), 0o755 if text.startswith("#!") else 0o644
                tar.addfile(entry, io.BytesIO(data))
        await self._run_setup("tar -xm --no-same-owner --recursive-unlink", archive.getvalue())

    async def shell(self, command: str) -> str:
        """What a command of the policy's printed, after the verdict on it, if there is one."""
        status, output = await self._run(_SHELL, command, self._max_output)
        text = output[: self._max_output].decode(errors="replace").rstrip()
        if status is None:
            limit = (
                f"{self._settings.output_kib} KiB of output"
                if len(output) > self._max_output
                else f"{self._settings.seconds:g} s"
            )
            return f"Error: the command was stopped at the limit of {limit}.\n{text}".rstrip()
        return f"Error: exit status {status}.\n{text}".rstrip() if status else text or "It printed nothing."

    async def read(self, path: str) -> str:
        """A file's text. Raises OSError with the reason."""
        return await self._run_file_command(f"cat -- {_quoted(path)}", "")

    async def write(self, path: str, text: str) -> None:
        """Creates or replaces a file. Raises OSError with the reason."""
        await self._run_file_command(
            f'mkdir -p -- "$(dirname -- {_quoted(path)})" && cat > {_quoted(path)}', text
        )

    async def archive(self, unchanged: dict[str, str]) -> bytes | None:
        """The folder as an archive. None if a process is left, the disk is full or such a file changed."""
        status, listed = await self._run(_PROCESSES, "", 1 << 20)
        if status != 0 or (not self._settings.allow_background and {*listed.split()} - self._processes):
            return None
        for path, text in unchanged.items():
            # `read` would raise OSError for a missing file, as a service does for a lost connection.
            status, content = await self._run(f"cat -- {shlex.quote(path)}", "", self._max_disk)
            if status != 0 or content.decode(errors="replace") != text:
                return None
        packing = '[ "$(stat -fc %a .)" -gt 0 ] && tar -cS --exclude=__pycache__ . 2>/dev/null'
        status, archive = await self._container.run(packing, b"", _SETUP_SECONDS, self._max_disk)
        return archive if status == 0 else None

    @classmethod
    async def passes(
        cls, settings: WorkspaceSettings, archive: bytes, seeded: dict[str, str], tests: dict[str, str]
    ) -> bool:
        """Runs the tests in a new container, which has nothing of the policy's but its files."""
        # Time is measured on the clock, so each run of tests gets a core.
        cores = _testing.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MAX_RUNNING))
        async with cores, cls.open(settings) as fresh:
            unpacking = f"tar -xm --no-same-owner && chmod -R u+rwX . && {removal_of_hooks(seeded)}"
            if (await fresh._container.run(unpacking, archive, _SETUP_SECONDS, 1 << 20))[0] != 0:
                return False
            files = settings_among(seeded) | tests
            if settings.test_command:
                command, given, proof = settings.test_command, "", ""
            else:  # the tests never touch the disk, and a program that exits early does not print the proof
                sources, proof = python_tests(tests), secrets.token_hex(16)
                command, given = f"exec python -PB -c {shlex.quote(_HARNESS)}", json.dumps([proof, sources])
                files |= dict.fromkeys(sources, "")
            try:
                await fresh.put(files)
            except _SetupFailed:  # the policy's files stand in their way, or leave no room
                return False
            status, output = await fresh._container.run(
                command, given.encode(), settings.test_seconds, fresh._max_disk
            )
            return status == 0 and proof.encode() in output

    async def _run(self, command: str, text: str, max_bytes: int) -> tuple[int | None, bytes]:
        return await self._container.run(
            command, text.encode(errors="replace"), self._settings.seconds, max_bytes
        )

    async def _run_file_command(self, command: str, text: str) -> str:
        status, output = await self._run(command, text, self._max_disk)
        if status != 0:
            raise OSError(
                "it is too large, or never ends"
                if status is None
                else output[-300:].decode(errors="replace").strip()
            )
        return output.decode(errors="replace")

    async def _run_setup(self, command: str, stdin: bytes = b"") -> bytes:
        status, output = await self._container.run(command, stdin, _SETUP_SECONDS, 1 << 20)
        if status != 0:
            raise _SetupFailed(
                f"the workspace could not be set up: {output[-300:].decode(errors='replace').strip()}"
            )
        return output


def check_workspace(settings: WorkspaceSettings) -> None:
    """Raises InputError unless a workspace opens. An installed bubblewrap may be denied its namespaces."""

    async def try_once() -> None:
        async with Workspace.open(settings) as workspace:
            await workspace.put({"file": ""})
            program = (settings.test_command or "python").split()[0]
            is_plain = re.fullmatch(r"[\w.-]+", program)
            if is_plain and (await workspace.shell(f"command -v {program}")).startswith("Error"):
                raise InputError(
                    f"A workspace has no program '{program}' to run its tests with. "
                    "Set workspace.test_command to one that it has, such as 'python -m pytest'."
                )

    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
            thread.submit(asyncio.run, try_once()).result()
    except Unavailable as error:
        raise InputError(
            f"No workspace can be opened ({error}). Install bubblewrap 0.8 or later, on a Linux that allows "
            "user namespaces, or name a container service with 'workspace.service'."
        ) from None


def _quoted(path: str) -> str:
    if "\0" in path or len(path) > 4096:
        raise OSError("that is no file's name")
    return shlex.quote(path)
