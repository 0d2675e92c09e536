"""Times GRPO, SFT and DPO on real text beside TRL, on the CPU. Both sides take the same rows in one order."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.shapes import MODEL, Shape, grpo_recipe, write_rows
from benchmarks.sides import fastest_microbatch, print_row, run_rlhf, run_trl
from rlhf.data.columns import Table
from rlhf.data.layouts import read_tasks
from rlhf.data.replies import read_demonstrations
from rlhf.recipe.presets import merge

MAX_NEW_TOKENS, ROWS_PER_STEP = 256, 4


def questions_recipe(folder: Path, file: Path) -> dict[str, Any]:
    """Rewards are random, or rlhf would skip the groups that a small model gets all wrong."""
    tasks, _ = read_tasks(Table.read(file))
    write_rows(rows := folder / "questions.jsonl", [{"prompt": task.prompt} for task in tasks])
    data = {"train": str(rows), "chat_template": True, "shuffle": False}
    recipe = grpo_recipe(folder, MODEL, Shape(1, MAX_NEW_TOKENS, ROWS_PER_STEP), 1)
    return merge(recipe, {"data": data, "rollout": {"ignore_eos": False}})


def offline_recipe(folder: Path, file: Path, algorithm: str) -> dict[str, Any]:
    """For SFT, a pair gives its conversation with the chosen reply. Only the last turn carries loss."""
    rows = []
    for each in read_demonstrations(Table.read(file))[0]:
        *earlier, last = [*each.task.messages, *each.replies[0]]
        pair = dict(zip(("chosen", "rejected"), each.replies, strict=False))
        own = {"prompt": each.task.messages, **pair}
        rows.append(own if algorithm == "dpo" else {"prompt": earlier, "completion": [last]})
    write_rows(written := folder / f"{algorithm}.jsonl", rows)
    shared = grpo_recipe(folder, MODEL, Shape(1, 1), 1)
    return {
        "model": shared["model"],
        "data": {"train": str(written), "shuffle": False},
        "algorithm": algorithm,
        "rollout": {"prompts_per_step": ROWS_PER_STEP},
        "train": shared["train"],
    }


def compare(scratch: Path, recipe: dict[str, Any], steps: int, sizes: list[int], shown: str) -> list[object]:
    """`shown` is a metric that tells whether both sides did like work."""
    trial = recipe if "rewards" not in recipe else merge(recipe, {"rollout": {"prompts_per_step": 1}})
    size, tried = fastest_microbatch(scratch, trial, sizes)
    recipe = merge(recipe, {"train": {"steps": 1 + steps}})
    ours = run_rlhf(scratch, recipe)
    (trl,) = run_trl(scratch, recipe, [size])
    if not all(step["policy/grad_norm"] > 0 for run in (trl, ours) for step in run.steps):
        raise SystemExit(f"A step did not learn: {trl.steps}, {ours.steps}")
    work = f"{shown} {trl.mean(shown):.3f} and {ours.mean(shown):.3f}"
    return [f"{trl} at {size}", ours, f"{trl.seconds / ours.seconds:.2f}", work, tried]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, help="for GRPO, such as GSM8K")
    parser.add_argument("--conversations", type=Path, help="for SFT")
    parser.add_argument("--pairs", type=Path, help="for DPO")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    arguments = parser.parse_args()
    if not (arguments.questions or arguments.conversations or arguments.pairs):
        parser.error("name a file for at least one job")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print_row("Job", "TRL", "rlhf on Ray", "Speed over TRL", "Work", "TRL's micro-batches", is_header=True)
    with tempfile.TemporaryDirectory() as name:
        scratch, steps = Path(name), arguments.steps
        if arguments.questions:
            recipe = questions_recipe(scratch, arguments.questions)
            print_row("GRPO", *compare(scratch, recipe, steps, [1, 2, 4], "rollout/response_tokens"))
        for algorithm, file in (("sft", arguments.conversations), ("dpo", arguments.pairs)):
            if file:
                recipe = offline_recipe(scratch, file, algorithm)
                print_row(algorithm.upper(), *compare(scratch, recipe, steps, [1, 2], f"{algorithm}/loss"))


if __name__ == "__main__":
    main()
