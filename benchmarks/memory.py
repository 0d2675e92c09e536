"""Runs a command and measures the peak memory of all its processes together."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import psutil

_SAMPLE_SECONDS, _SAMPLES_PER_SCAN = 0.25, 20
_RESERVE_BYTES = 2**31  # a machine without swap stops answering before the system ends a process


def run_and_measure(command: list[str], log: Path, variables: dict[str, str] | None = None) -> int:
    """Returns bytes: every process's private resident memory, plus the largest shared part once.

    Proportional set sizes would be more exact, but reading them slows the command that is being timed.
    """
    peak, samples, family = 0, 0, []
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | (variables or {})
        ) as child,
    ):
        root = psutil.Process(child.pid)
        while child.poll() is None:
            if samples % _SAMPLES_PER_SCAN == 0:
                family = [root, *root.children(recursive=True)]
            peak, samples = max(peak, _resident_bytes(family)), samples + 1
            if psutil.virtual_memory().available < _RESERVE_BYTES:
                child.kill()
                raise SystemExit(f"Stopped at {peak / 2**30:.1f} GiB: this machine has too little memory.")
            time.sleep(_SAMPLE_SECONDS)
    if child.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    return peak


def _resident_bytes(processes: list[psutil.Process]) -> int:
    private = shared = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            mapped = getattr(memory, "shared", 0)
            private, shared = private + memory.rss - mapped, max(shared, mapped)
    return private + shared
