"""Runs an existing program as the agent, one process an episode, against the episode's chat endpoint."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, cast

from rlhf.agents.policy import Policy
from rlhf.episode import FILES, Task
from rlhf.errors import InputError

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_STDERR_BYTES = 2000
_CLOSING_SECONDS = 1.0
_MAX_OUTPUT_BYTES = 64 * 2**20
_PROVIDER_VARIABLE = re.compile(r"(?i)(OPENAI|ANTHROPIC)_.*(KEY|TOKEN|URL|BASE|HOST|ENDPOINT|HEADERS).*")


def script_agent(
    path: str, args: list[str], python: str | None = None
) -> Callable[[Task, Policy], Awaitable[Any]]:
    """Makes an agent that runs the program once for each episode."""
    file = Path(path).absolute()
    if not file.is_file():
        raise InputError(f"agent.script: there is no file {path}. Correct the path.")
    if file.suffix != ".py" and not os.access(file, os.X_OK):
        raise InputError(f"agent.script: {path} is not executable. Run 'chmod +x' on it, or name a .py file.")
    if not (interpreter := shutil.which(python or sys.executable)):
        raise InputError(f"agent.python: there is no program {python}. Correct the path.")
    program = [interpreter, str(file)] if file.suffix == ".py" else [str(file)]

    async def agent(task: Task, policy: Policy) -> Any:
        prompt = _prompt_text(task)
        command = [*program, *(_filled(each, {**task.row, "prompt": prompt}) for each in args)]
        with tempfile.TemporaryDirectory(prefix="rlhf-output-", ignore_cleanup_errors=True) as folder:
            async with policy.endpoint() as (url, key):
                variables = _environment(url, key) | _episode_variables(policy) | {"RLHF_OUTPUT": folder}
                status, stderr = await _run(command, variables, prompt, policy.at_limit)
            if status and not policy.at_limit.is_set():
                how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
                raise RuntimeError(f"{file.name} {how}. {stderr}".strip())
            files = policy.outcome.artifacts[FILES] = _output_files(Path(folder))
        try:
            return json.loads(files.pop("reward", "null"))
        except ValueError:
            raise ValueError(
                "the file 'reward' should hold a number, or a JSON object of one for each role"
            ) from None

    return agent


def _output_files(folder: Path) -> dict[str, str]:
    files = [each for each in sorted(folder.rglob("*")) if each.is_file() and not each.is_symlink()]
    if sum(each.stat().st_size for each in files) > _MAX_OUTPUT_BYTES:
        raise ValueError(f"it left over {_MAX_OUTPUT_BYTES >> 20} MiB in RLHF_OUTPUT")
    return {each.relative_to(folder).as_posix(): each.read_text(errors="replace") for each in files}


def _episode_variables(policy: Policy) -> dict[str, str]:
    values = {"STEP": policy.step, "SAMPLE": policy.sample, "IS_EVALUATION": int(policy.is_evaluation)}
    return {f"RLHF_{name}": str(value) for name, value in values.items()}


def _prompt_text(task: Task) -> str:
    """Of a conversation, the last thing that the user said. The program brings its own system message."""
    said = [message for message in task.messages if message["role"] == "user"] or task.messages
    return _text(said[-1].get("content", ""))


def _filled(argument: str, values: dict[str, object]) -> str:
    """In one pass, so that braces in the data are not filled in too. Other braces stay, as in JSON."""
    return _PLACEHOLDER.sub(lambda name: _text(values.get(name[1], name[0])), argument)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _environment(url: str, key: str) -> dict[str, str]:
    """No client may find the address or the key of a real service, under any of the names that they read."""
    environment = {
        name: value for name, value in os.environ.items() if not _PROVIDER_VARIABLE.fullmatch(name)
    }
    for provider, address in {"OPENAI": url, "ANTHROPIC": url.removesuffix("/v1")}.items():
        environment |= {
            f"{provider}_BASE_URL": address,
            f"{provider}_API_BASE": address,
            f"{provider}_API_KEY": key,
        }
    # These two would send traces to OpenAI and fetch a list of prices, whatever the address is.
    environment |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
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


async def _run(
    command: list[str], environment: dict[str, str], stdin: str, at_limit: asyncio.Event
) -> tuple[int | None, str]:
    """The exit status and the end of stderr. A limit ends the program, which might retry for ever."""
    starting = asyncio.ensure_future(
        asyncio.get_running_loop().subprocess_exec(
            _Watcher, *command, stdin=PIPE, stdout=DEVNULL, env=environment, start_new_session=True
        )
    )
    waits: list[asyncio.Task[Any]] = []
    try:
        process, watcher = await asyncio.shield(starting)
        pipe = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
        if not pipe.is_closing():
            pipe.write(stdin.encode(errors="replace"))
            pipe.write_eof()
        waits += [asyncio.create_task(each.wait()) for each in (watcher.exited, at_limit)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in waits:
            each.cancel()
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
