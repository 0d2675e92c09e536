"""Runs rlhf or TRL in processes of their own, and reads what their steps cost."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.memory import run_and_measure
from benchmarks.shapes import rlhf_train
from rlhf.models.allocator import SETTINGS

# What rlhf does to its own allocator, TRL is given from outside.
_ALLOCATOR = {"THP_MEM_ALLOC_ENABLE": "1"} | {name: str(value) for name, (_, value) in SETTINGS.items()}


@dataclass(frozen=True)
class Run:
    output: Path
    peak_bytes: int

    @property
    def steps(self) -> list[dict[str, float]]:
        lines = map(json.loads, (self.output / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["step"] > 0]

    def mean(self, metric: str) -> float:
        """The first step only warms up, unless it is alone."""
        return statistics.mean(step[metric] for step in self.steps[1:] or self.steps)

    @property
    def seconds(self) -> float:
        return self.mean("time/step")

    @property
    def overhead(self) -> float:
        """The share of rlhf's timed steps in which neither a pass of the engine nor an update was running."""
        calls = [line.split() for line in self.output.with_name("busy").read_text().splitlines()]
        warmed_up = min(float(start) for name, start, _ in calls if name == "update")
        busy = sum(float(seconds) for _, start, seconds in calls if float(start) > warmed_up)
        return 1 - busy / (self.seconds * len(self.steps[1:]))

    def having_sampled(self, tokens: int) -> "Run":
        if not all(s["rollout/response_tokens"] == tokens and s["policy/grad_norm"] > 0 for s in self.steps):
            raise SystemExit(f"{self.output} did not do the stated work: {self.steps}")
        return self

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_bytes / 2**30:.1f} GiB"


def run_rlhf(scratch: Path, recipe: dict[str, Any], *arguments: str, shared: bool = True) -> Run:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = rlhf_train(folder, recipe | {"output_dir": "run", "tracking": {"wandb": "disabled"}})
    environment = {
        "PYTHONPATH": str(Path(__file__).with_name("hooks")),
        "BENCHMARK_BUSY": str(folder / "busy"),
        "BENCHMARK_UNSHARED": "" if shared else "1",
    }
    return Run(folder / "run", run_and_measure([*command, *arguments], folder / "log", environment))


def run_trl(scratch: Path, recipe: dict[str, Any], microbatches: Sequence[int]) -> list[Run]:
    """Once for each size of micro-batch, in one process, whose peak they all report."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    command = [
        sys.executable,
        "-m",
        "benchmarks.trl_side",
        str(folder / "recipe.yaml"),
        *map(str, microbatches),
    ]
    peak = run_and_measure(command, folder / "log", _ALLOCATOR)
    return [Run(folder / str(size), peak) for size in microbatches]


def fastest_microbatch(scratch: Path, recipe: dict[str, Any], sizes: Sequence[int]) -> tuple[int, str]:
    """The size, and what each one took."""
    seconds = {size: run.seconds for size, run in zip(sizes, run_trl(scratch, recipe, sizes), strict=True)}
    return min(sizes, key=seconds.__getitem__), ", ".join(
        f"{s:.1f} s at {size}" for size, s in seconds.items()
    )


def print_row(*cells: object, is_header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if is_header:
        print_row(*["---"] * len(cells))


def parse_runs(description: str | None, runs: Sequence[str]) -> argparse.Namespace:
    """The command line of a benchmark that trains several recipes with several seeds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", nargs="+", default=runs)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 4))
    return parser.parse_args()
