"""The way in: checks that the recipe's sandbox works, and runs programs in it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from rlhf.errors import InputError, Unavailable
from rlhf.recipe.agent import SandboxSettings
from rlhf.sandbox import local
from rlhf.sandbox.result import Result

_WAYS_OUT = (
    "Install bubblewrap 0.8 or later, on a Linux that allows user namespaces; or name a SandboxFusion "
    "service with 'sandbox: {url: URL}'; or let the code reach your files and network with "
    "'sandbox: {run_without_sandbox: true}'."
)


async def run(settings: SandboxSettings, code: str, stdin: str = "") -> Result:
    """Runs a Python program in the recipe's sandbox. Raises Unavailable if the sandbox itself fails."""
    if settings.url:
        from rlhf.sandbox import service

        return await service.run(settings, code, stdin)
    return await local.run(settings, code, stdin)


def check(settings: SandboxSettings) -> None:
    """Raises InputError unless a program runs. An installed bubblewrap may be denied its namespaces."""
    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
            result = thread.submit(asyncio.run, run(settings, "print(6 * 7)")).result()
    except Unavailable as error:
        advice = "Start the service, or correct 'sandbox.url'." if settings.url else _WAYS_OUT
        raise InputError(f"The model's code has no sandbox to run in ({error}). {advice}") from None
    if result.status != 0 or result.stdout.strip() != "42":
        raise InputError(
            f"A one-line program does not run in the sandbox: {result!r:.300}. "
            "Raise 'sandbox.seconds' or 'sandbox.memory_mib'."
        )
