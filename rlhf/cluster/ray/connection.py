"""Joins the Ray that RAY_ADDRESS names, or starts a private one and stops it afterwards.

The private Ray listens on loopback only and wants a random token, which never touches the disk.
It sends nothing anywhere. Even with usage statistics off, a starting head asks cloud metadata
addresses where it runs, unless `ray_bootstrap_config.yaml` is in its home folder. So Ray's own
processes get a temporary home with that file, and the actors get the real one back.
"""

import logging
import os
import re
import secrets
import shutil
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from rlhf.cluster.jobs.secrets import FORWARDED
from rlhf.errors import InputError, RunError, describe

_TOKEN = secrets.token_hex(32)  # one per process, since Ray remembers the first that it reads
_CONNECT_SECONDS = 10
# Ray's socket paths must stay under about 100 bytes, and it passes them on as ASCII, unquoted.
_TEMP_PATH = re.compile(r"[\w./-]{1,20}", re.ASCII)
# A starting node gives its agents 15 s, which no setting lengthens. A busy machine or a slow disk needs more.
LATE_START, START_ATTEMPTS = "node timed out during startup", 3


@contextmanager
def connect() -> Iterator[dict[str, str]]:
    """Yields the variables that actors must set before they load anything."""
    address = os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        # Under `uv run`, Ray would upload the current folder and install everything again for each actor.
        stack.enter_context(_environment({"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}))
        if address and address != "local":
            _join(address, stack)
            names = os.environ.get(FORWARDED, "").split(",")
            yield {k: v for k, v in os.environ.items() if k in names or k.startswith(("HF_", "THP_"))}
        else:
            _start_private(stack)
            yield {"HOME": str(Path.home())}


def _join(address: str, stack: ExitStack) -> None:
    if "://" in address:
        raise InputError(f"RAY_ADDRESS is {address}. Run on a node of the cluster, with HOST:PORT or 'auto'.")
    import ray

    if not ray.is_initialized():
        _check_reachable(address)
        try:
            ray.init(address=address, logging_level=logging.ERROR)
        except Exception as error:  # refused, unauthorised and mismatched versions all differ in type
            cause = " ".join(describe(error).split())
            fix = ". Install the cluster's versions here." if "Version mismatch" in cause else ""
            raise RunError(f"Cannot join Ray at RAY_ADDRESS={address}: {cause}{fix}") from None
        stack.callback(ray.shutdown)


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if address == "auto":
        return
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"RAY_ADDRESS is {address}. It should be HOST:PORT or 'auto'.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise RunError(
            f"Nothing answers at RAY_ADDRESS={address} ({describe(error)}). "
            "Check it, or unset it for a Ray on this machine."
        ) from None


def _start_private(stack: ExitStack) -> None:
    is_usable = _TEMP_PATH.fullmatch(tempfile.gettempdir())
    home = Path(tempfile.mkdtemp(prefix="rlhf", dir=None if is_usable else "/tmp"))
    stack.callback(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    private = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        # At Ray's own 15, an actor gets a thirtieth of a core that any other program wants too.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
    }
    stack.enter_context(_environment(private))
    import ray  # reads those variables now
    from ray._private import ray_constants
    from ray._raylet import AuthenticationMode, get_authentication_mode  # type: ignore[attr-defined]

    if ray.is_initialized():
        return  # the calling program has a Ray of its own
    ray_constants.ENABLE_RAY_CLUSTER = False  # in case a user's code imported Ray before us
    if get_authentication_mode() != AuthenticationMode.TOKEN:
        raise InputError("Ray was imported with authentication off. Set RAY_AUTH_MODE=token before that.")
    started: list[psutil.Process] = []
    stack.callback(_stop_private, started)
    for _ in range(START_ATTEMPTS):
        if _try_to_start(home, started):
            return
        _stop_private(started)
    raise RunError(
        f"Ray timed out while starting, {START_ATTEMPTS} times. The machine may be too busy, or the disk "
        "with its Python packages too slow. Try again, or add --local."
    )


def _try_to_start(home: Path, started: list[psutil.Process]) -> bool:
    """False if Ray was too slow for its own deadline. Either way, its processes are added to `started`."""
    import ray

    earlier = psutil.Process().children()
    try:
        with _environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
            ray.init(
                address="local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=str(home)
            )
    except Exception as error:  # Ray raises a plain one
        if LATE_START not in str(error):
            raise
        return False
    finally:
        started += (child for child in psutil.Process().children() if child not in earlier)
    return True


def _stop_private(started: list[psutil.Process]) -> None:
    """Ray's shutdown returns while its workers and agents are still ending, so see to those too."""
    import ray

    family = list(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
    try:
        ray.shutdown()
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=1)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
