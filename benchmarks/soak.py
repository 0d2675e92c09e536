"""Each process's memory over a long run on Ray: PPO with staleness, an agent worker, W&B and saves."""

import argparse
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import sparse
from benchmarks.shapes import rlhf_train

_KINDS = {"ray::Host": "Workers", "rlhf.rewards": "Rewards", "wandb": "W&B", "ray": "Ray's own"}


def length(response: str) -> float:
    return len(response)


def memory_by_kind(controller: psutil.Process) -> Counter[str]:
    """Private resident MiB."""
    found = Counter[str]()
    for process in (controller, *controller.children(recursive=True)):
        with suppress(psutil.Error):
            command, memory = " ".join(process.cmdline()[:4]), process.memory_info()
            kind = next((name for sign, name in _KINDS.items() if sign in command), "Ray's own")
            found["Controller" if process == controller else kind] += (memory.rss - memory.shared) >> 20
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    seeds, marks = f"seeds:0..{sparse.LOCKS - 1}", [steps * tenths // 10 for tenths in (1, 2, 4, 6, 8, 10)]
    recipe = {
        "model": "model",
        "data": seeds,
        "eval": {"every": 50, "sets": {"locks": seeds}},
        "agent": {"environment": f"{sparse.__file__}:Lock", "max_turns": sparse.PRESSES},
        "rewards": [{"function": f"{__file__}:length"}],
        "algorithm": "ppo",
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 2, "max_new_tokens": 1, "max_staleness": 2},
        "train": {"steps": 2 * steps, "checkpoint_every": 25, "keep_checkpoints": 2},
        "tracking": {"wandb": "offline"},
        "cluster": {"agent": {"workers": 1}},
        "output_dir": "run",
    }
    rows = []
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        folder = Path(scratch)
        sparse.save_model(folder / "model", seed=0)
        with subprocess.Popen(rlhf_train(folder, recipe), stdout=log, stderr=log) as run:
            for mark in marks:
                while not (folder / f"run/episodes/step-{mark:06d}.jsonl").exists():
                    if run.poll() is not None:
                        raise SystemExit((folder / "log").read_text()[-3000:])
                    time.sleep(0.2)
                rows.append(memory_by_kind(psutil.Process(run.pid)))
            run.terminate()
    print(
        "| MiB | " + " | ".join(f"Step {mark}" for mark in marks) + " |\n" + "| --- " * (len(marks) + 1) + "|"
    )
    for kind in rows[0]:
        print(f"| {kind} | " + " | ".join(str(row[kind]) for row in rows) + " |")
    print("| In all | " + " | ".join(str(row.total()) for row in rows) + " |")


if __name__ == "__main__":
    main()
