"""Times the whole quickstart command on this checkout and on an earlier commit, in turn, for each seed."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rlhf
from benchmarks.sides import print_row

CHECKOUT = Path(__file__).parents[1]


def quickstart(code: Path, output: Path, seed: int) -> tuple[float, list[dict[str, float]]]:
    """Returns the command's seconds, and its metrics."""
    command = [sys.executable, "-m", "rlhf", "train", "recipes/quickstart.yaml"]
    start = time.perf_counter()
    subprocess.run(
        [*command, f"seed={seed}", f"output_dir={output}"],
        cwd=code,
        env=os.environ | {"PYTHONPATH": str(code)},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    seconds = time.perf_counter() - start
    return seconds, rlhf.read_run(output).metrics()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="7f9bdb0")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    print_row("Code", "Seed", "Held-out reward", "Whole command", "Steps", "Evaluations", is_header=True)
    with tempfile.TemporaryDirectory() as name:
        scratch, totals = Path(name), {"Now": 0.0, arguments.commit: 0.0}
        archive = subprocess.check_output(["git", "archive", arguments.commit], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
        for seed in arguments.seeds:
            for side, code in zip(totals, (CHECKOUT, scratch), strict=True):
                seconds, lines = quickstart(code, scratch / f"{side}-{seed}", seed)
                totals[side] += seconds
                rewards = ", ".join(f"{e['eval/test/reward']:.3f}" for e in lines if "time/eval" in e)
                parts = (sum(line.get(key, 0) for line in lines) for key in ("time/step", "time/eval"))
                print_row(side, seed, rewards, *(f"{each:.0f} s" for each in (seconds, *parts)))
    print(f"\nNow over {arguments.commit}: {totals['Now'] / totals[arguments.commit]:.2f}")


if __name__ == "__main__":
    main()
