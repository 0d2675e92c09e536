"""From the start of `rlhf train` to the end of its first step, on a large file.

python -m benchmarks.prompts [--rows 100000 1000000] [--layout plain|verl|sft]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import pyarrow
import pyarrow.parquet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASELINE_ROWS = 100  # what this run takes is not the data's
_WORDS = "the farmer sells twelve apples each day and buys three times as many pears for her shop".split()  # noqa: SIM905


def make_rows(count: int, layout: str) -> Iterator[dict[str, Any]]:
    """Questions of about 240 characters and worked answers of about 290, as in GSM8K."""
    generator = random.Random(0)
    for index in range(count):
        question = f"Problem {index}: {' '.join(generator.choices(_WORDS, k=42))}?"
        if layout == "plain":
            yield {"question": question, "answer": str(index)}
        elif layout == "sft":
            reply = {"role": "assistant", "content": " ".join(generator.choices(_WORDS, k=52))}
            yield {"messages": [{"role": "user", "content": question}, reply]}
        else:
            yield {
                "data_source": "sums",
                "prompt": [{"role": "user", "content": question}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": str(index)},
                "extra_info": {"split": "train", "index": index},
            }


def write_data(folder: Path, count: int, layout: str) -> Path:
    rows = make_rows(count, layout)
    if layout != "verl":
        with (path := folder / "train.jsonl").open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        return path
    schema = pyarrow.Table.from_pylist(list(make_rows(1, layout))).schema
    with pyarrow.parquet.ParquetWriter(path := folder / "train.parquet", schema) as writer:
        while some := list(islice(rows, 50_000)):
            writer.write_table(pyarrow.Table.from_pylist(some, schema))
    return path


def measure(count: int, layout: str) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the peak GiB of the process."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "reward.py").write_text("def score(response, answer):\n    return len(response)\n")
        recipe = {
            "model": MODEL,
            "data": str(write_data(folder, count, layout)),
            "rewards": [{"function": "reward.py:score"}],
            "algorithm": "grpo",
            "rollout": {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 4},
            "train": {"steps": 1},
            "tracking": {"wandb": "disabled"},
            "output_dir": "run",
        }
        if layout == "sft":
            recipe |= {"algorithm": "sft", "rewards": [], "rollout": {"prompts_per_step": 2}}
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        command = [sys.executable, "-m", "rlhf", "train", str(folder / "recipe.yaml"), "--local"]
        metrics, start, peak, cpu = folder / "run/metrics.jsonl", time.perf_counter(), 0, 0.0
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                peak, cpu = max(peak, process.memory_info().rss), sum(process.cpu_times()[:2])
                time.sleep(0.05)
            seconds = time.perf_counter() - start
        if process.returncode:
            sys.exit("The run failed.")
        return seconds, cpu, peak / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument(
        "--layout", choices=("plain", "verl", "sft"), default="plain", help="verl's is parquet"
    )
    arguments, baseline = parser.parse_args(), 0.0
    print(
        f"{os.cpu_count()} cores\n{'rows':>10} {'seconds':>8} {'CPU seconds':>12} {'GiB':>6} {'for data':>9}"
    )
    for count in (BASELINE_ROWS, *arguments.rows):
        seconds, cpu, memory = measure(count, arguments.layout)
        baseline = baseline or memory
        print(
            f"{count:>10,} {seconds:>8.1f} {cpu:>12.1f} {memory:>6.2f} {memory - baseline:>9.2f}", flush=True
        )


if __name__ == "__main__":
    main()
