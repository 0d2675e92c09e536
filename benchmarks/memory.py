"""Runs a command and measures the peak memory of all its processes together."""

import contextlib
import subprocess
import time
from pathlib import Path

import psutil

_SAMPLE_SECONDS, _SAMPLES_PER_SCAN = 0.25, 20


def run_and_measure(command: list[str], log: Path) -> int:
    """Returns bytes: every process's private resident memory, plus the largest shared part once.

    Proportional set sizes would be more exact, but reading them slows the command that is being timed.
    """
    peak, samples, family = 0, 0, []
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as child:
        root = psutil.Process(child.pid)
        while child.poll() is None:
            if samples % _SAMPLES_PER_SCAN == 0:
                family = [root, *root.children(recursive=True)]
            peak, samples = max(peak, _resident_bytes(family)), samples + 1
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
