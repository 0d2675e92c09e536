"""The quickstart's steps with rlhf on Ray and with TRL, and what each result scores on the held-out set."""

import tempfile
from pathlib import Path

from benchmarks.sides import Run, fastest_microbatch, print_row, run_rlhf, run_trl

QUICKSTART = {"extends": str(Path(__file__).parents[1] / "recipes/quickstart.yaml")}
_TRL_MICROBATCHES = (8, 16, 48)


def held_out_reward(scratch: Path, run: Run) -> float:
    """Both adapters are scored by the same code, as the start of a run that changes nothing."""
    still = {"model": {"path": str(run.output / "final")}, "train": {"steps": 1, "learning_rate": 0.0}}
    return run_rlhf(scratch, QUICKSTART | still, "--local").mean("eval/test/reward")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        size, tried = fastest_microbatch(scratch, QUICKSTART | {"train": {"steps": 1}}, _TRL_MICROBATCHES)
        print(f"TRL's first step by micro-batch: {tried}\n")
        ours = run_rlhf(scratch, QUICKSTART | {"eval": {"sets": {"test": {"limit": 1}}}})
        runs = {"TRL": run_trl(scratch, QUICKSTART, [size])[0], "rlhf": ours}
        seconds = {name: sum(step["time/step"] for step in run.steps) for name, run in runs.items()}
        print_row("Side", "All steps", "Speed over TRL", "Held-out reward", is_header=True)
        for name, run in runs.items():
            speed, reward = seconds["TRL"] / seconds[name], held_out_reward(scratch, run)
            print_row(name, f"{seconds[name]:.0f} s", f"{speed:.2f}", f"{reward:.2f}")


if __name__ == "__main__":
    main()
