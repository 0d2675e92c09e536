"""Checks the invariants on a GPU, and times the default settings on random weights in Qwen2.5's shapes."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

# The most important come first. The last ones are run while there is time.
REQUIRED = ["invariants", "sync", "parts-0.5B", "step-0.5B", "plain-0.5B", "parts-7B"]
OPTIONAL = ["long-0.5B", "step-7B", "plain-7B", "trl-0.5B", "colocated-0.5B"]
FALLBACK = "running without"  # how a worker reports a fast path that it left out
_CLEANING_SECONDS = 15


def run_stage(command: list[str], seconds: float) -> list[str]:
    """Prints its lines as they come, and returns what went wrong. It raises TimeoutError after `seconds`."""
    problems, is_late = [], threading.Event()
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as child:

        def end() -> None:
            is_late.set()
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

        (timer := threading.Timer(seconds, end)).start()
        try:
            for line in child.stdout or ():
                print(line, end="", flush=True)
                problems += [line.strip()] * (FALLBACK in line)
            status, was_late = child.wait(), is_late.is_set()
        finally:
            timer.cancel()
            end()
    if was_late and not problems:
        raise TimeoutError
    return problems + [f"it ended with status {status}"] * bool(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model and batch, which a CPU can run")
    parser.add_argument("--only", nargs="+", choices=REQUIRED + OPTIONAL, help="these stages, all required")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    options = parser.parse_args()
    deadline, failures = time.monotonic() + 60 * options.minutes - _CLEANING_SECONDS, list[str]()
    with tempfile.TemporaryDirectory() as scratch:
        for stage in options.only or REQUIRED + OPTIONAL:
            # A process for each keeps our settings of torch from the baselines, and frees the GPU's memory.
            command = [sys.executable, "-u", "-m", "benchmarks.gpu_check.stages", stage, scratch]
            print(f"\n== {stage}", flush=True)
            try:
                problems = run_stage(command + ["--tiny"] * options.tiny, deadline - time.monotonic())
            except TimeoutError:
                print(f"The time is up. Run it alone with --only {stage}.")
                problems = ["it did not end in time"] * bool(options.only or stage in REQUIRED)
            failures += [f"{stage}: {problem}" for problem in problems]
            if Path(scratch, "no-gpu").exists():
                break
    if failures:
        raise SystemExit("\n".join(["\nThe check failed.", *failures]))
    print("\nThe check passed.")


if __name__ == "__main__":
    main()
