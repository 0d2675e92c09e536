"""Runs an existing program as the agent, one process an episode, against the episode's chat endpoint."""

import asyncio
import json
import os
import re
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import cast

from rlhf.agents.policy import Policy
from rlhf.episode import Task
from rlhf.errors import InputError

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_STDERR_BYTES = 2000
_CLOSING_SECONDS = 1.0


def script_agent(path: str, args: list[str]) -> Callable[[Task, Policy], Awaitable[None]]:
    """Makes an agent that runs the program once for each episode."""
    file = Path(path).absolute()
    if not file.is_file():
        raise InputError(f"agent.script: there is no file {path}. Correct the path.")
    if file.suffix != ".py" and not os.access(file, os.X_OK):
        raise InputError(f"agent.script: {path} is not executable. Run 'chmod +x' on it, or name a .py file.")
    program = [sys.executable, str(file)] if file.suffix == ".py" else [str(file)]

    async def agent(task: Task, policy: Policy) -> None:
        prompt = _prompt_text(task)
        command = [*program, *(_filled(each, {**task.row, "prompt": prompt}) for each in args)]
        async with policy.endpoint() as (url, key):
            status, stderr = await _run(command, _environment(url, key), prompt)
        if status:
            how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
            raise RuntimeError(f"{file.name} {how}. {stderr}".strip())

    return agent


def _prompt_text(task: Task) -> str:
    """Of a conversation, the last thing that the user said. The program brings its own system message."""
    said = [message for message in task.messages if message["role"] == "user"] or task.messages
    return _text(said[-1].get("content", ""))


def _filled(argument: str, values: dict[str, object]) -> str:
    """In one pass, so that braces in the data are not filled in turn. Other braces stay, as in JSON."""
    return _PLACEHOLDER.sub(lambda name: _text(values.get(name[1], name[0])), argument)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _environment(url: str, key: str) -> dict[str, str]:
    # LangChain and LiteLLM read OPENAI_API_BASE, which must not point anywhere else.
    environment = {**os.environ, "OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": key}
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1", "localhost"]))
    return environment | {"no_proxy": direct, "NO_PROXY": direct}


class _Watcher(asyncio.SubprocessProtocol):
    """Tells the exit from the closing of the pipes, which a child of the program may hold open."""

    def __init__(self) -> None:
        self.stderr = b""
        self.exited, self.drained = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.stderr = (self.stderr + data)[-_STDERR_BYTES:]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


async def _run(command: list[str], environment: dict[str, str], stdin: str) -> tuple[int | None, str]:
    """The exit status and the end of stderr."""
    starting = asyncio.ensure_future(
        asyncio.get_running_loop().subprocess_exec(
            _Watcher, *command, stdin=PIPE, stdout=DEVNULL, env=environment, start_new_session=True
        )
    )
    try:
        process, watcher = await asyncio.shield(starting)
        pipe = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
        if not pipe.is_closing():
            pipe.write(stdin.encode(errors="replace"))
            pipe.write_eof()
        await watcher.exited.wait()
    finally:
        await _end(*await starting)  # a cancellation may come before the start is reported
    return process.get_returncode(), watcher.stderr.decode(errors="replace").strip()


async def _end(process: asyncio.SubprocessTransport, watcher: _Watcher) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies
        os.killpg(process.get_pid(), signal.SIGKILL)
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(watcher.drained.wait(), _CLOSING_SECONDS)
    finally:
        process.close()
