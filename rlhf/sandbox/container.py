"""A workspace's container on this machine: one bubblewrap that lasts, with its files in memory."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

from rlhf.errors import Unavailable, describe
from rlhf.recipe.agent import WorkspaceSettings
from rlhf.sandbox import bubblewrap
from rlhf.sandbox.local import ENVIRONMENT

_SERVER = Path(__file__).with_name("command_server.py").read_text()
_SLACK_SECONDS, _STOP_SECONDS = 60, 5


class Bubblewrap:
    """The default container. It starts at its first command, and its files go with its last process."""

    def __init__(self, settings: WorkspaceSettings) -> None:
        self._settings, self._lock = settings, asyncio.Lock()
        self._starting: asyncio.Future[asyncio.subprocess.Process] | None = None

    async def run(
        self, command: str, stdin: bytes, seconds: float, max_bytes: int
    ) -> tuple[int | None, bytes]:
        """See `Container.run`."""
        request = json.dumps([command, len(stdin), seconds, max_bytes]).encode()
        try:
            async with self._lock, asyncio.timeout(seconds + _SLACK_SECONDS):
                self._starting = self._starting or asyncio.ensure_future(self._start())
                process = await asyncio.shield(self._starting)
                assert process.stdin and process.stdout and process.stderr
                process.stdin.write(request + b"\n" + stdin)
                if not (line := await process.stdout.readline()):
                    reason = (await process.stderr.read(1 << 16)).decode(errors="replace").strip()[-300:]
                    raise Unavailable(f"the workspace ended: {reason or 'it was killed. Is memory short?'}")
                status, size = json.loads(line)
                return status, await process.stdout.readexactly(size)
        except (OSError, EOFError) as error:
            raise Unavailable(f"the workspace does not answer: {describe(error)}") from None

    async def close(self) -> None:
        """Returns once every process inside has gone."""
        if self._starting is None:
            return
        with suppress(OSError, Unavailable):
            process = await self._starting
            assert process.stdin
            process.stdin.close()
            try:
                await asyncio.wait_for(process.communicate(), _STOP_SECONDS)
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)

    async def _start(self) -> asyncio.subprocess.Process:
        settings, packages = self._settings, os.pathsep.join(bubblewrap.package_folders())
        return await asyncio.create_subprocess_exec(
            *bubblewrap.command(settings.disk_mib << 20),
            *(
                str(bubblewrap.INTERPRETER),
                "-ISB",
                "-c",
                _SERVER,
                str(settings.memory_mib << 20),
                str(settings.processes),
            ),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd="/",
            env=ENVIRONMENT | {"HOME": bubblewrap.SCRATCH, "PYTHONPATH": packages, "LANG": "C.UTF-8"},
            start_new_session=True,
        )
