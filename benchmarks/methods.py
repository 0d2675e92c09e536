"""Each published method beside its baseline, on the recipes of recipes/methods/. Run `make methods` first."""

import argparse
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import rlhf
from benchmarks.sides import print_row
from rlhf.tracking.console import Display
from rlhf.training.evaluate import evaluate
from rlhf.training.export import export

RECIPES = Path(__file__).parents[1] / "recipes/methods"
BASELINES = {
    "ppo": ("ma_rlhf", "hl_gauss", "process_ppo", "esrl"),
    "ppo_in_turns": ("archer",),
    "grpo": ("oreal", "cure", "text_mix", "gere", "recap"),
    "sft": ("alol", "dqo", "direct_advantage"),
}
AVERAGES = {"grpo, --average 0.2": False, "grpo, --average 0.2 --adaptive": True}
SUCCESSES = "sft, on the right samples only"


@dataclass(frozen=True)
class Result:
    reward: float
    story_loss: float


def story_loss(model: Path) -> float:
    return evaluate(str(RECIPES / "pretrain.yaml"), [], str(model), 1, True, Display())["stories"]["sft/loss"]


def measure(model: Path, seed: int) -> Result:
    found = evaluate(str(RECIPES / "grpo.yaml"), [f"seed={seed}"], str(model), 1, True, Display())
    return Result(found["test"]["reward"], story_loss(model))


def train(name: str, seed: int, output: Path, *overrides: str) -> Result:
    final = rlhf.train(
        RECIPES / f"{name}.yaml", [f"seed={seed}", f"output_dir={output}", *overrides], local=True
    )
    last = json.loads(final.with_name("metrics.jsonl").read_text().splitlines()[-1])
    return Result(last["eval/test/reward"], story_loss(final))


def run(name: str, seed: int) -> dict[str, Result]:
    """With whatever else is derived from that recipe."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        scratch = Path(folder)
        found = {name: train(name, seed, scratch / "run")}
        if name == "grpo":
            found["the start"] = measure(RECIPES.parents[1] / "runs/methods/pretrain/final", seed)
            for title, adaptive in AVERAGES.items():
                export(
                    scratch / "run",
                    averaged := scratch / str(adaptive),
                    True,
                    "float32",
                    False,
                    0.2,
                    adaptive,
                )
                found[title] = measure(averaged, seed)
        if name == "sft":
            lines = (RECIPES / "data/samples.jsonl").read_text().splitlines(keepends=True)
            (scratch / "right.jsonl").write_text(
                "".join(each for each in lines if json.loads(each)["reward"])
            )
            found[SUCCESSES] = train(name, seed, scratch / "right", f"data={scratch}/right.jsonl")
    return found


def main() -> None:
    every = [name for baseline, methods in BASELINES.items() for name in (baseline, *methods)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--recipes", nargs="+", choices=every, default=every)
    arguments = parser.parse_args()
    print_row("Recipe", "Reward", "By seed", "Loss on stories", is_header=True)
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 4), get_context("spawn")) as pool:
        pending = [[pool.submit(run, name, seed) for seed in arguments.seeds] for name in arguments.recipes]
        for futures in pending:
            by_seed = [each.result() for each in futures]
            for title in by_seed[0]:
                rewards = [each[title].reward for each in by_seed]
                loss = fmean(each[title].story_loss for each in by_seed)
                print_row(
                    title, f"{fmean(rewards):.2f}", ", ".join(f"{n:.2f}" for n in rewards), f"{loss:.3f}"
                )


if __name__ == "__main__":
    main()
