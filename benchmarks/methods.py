"""Each published method beside its baseline, on the recipes of recipes/methods/."""

import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import astuple, dataclass
from io import StringIO
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import rlhf
from benchmarks.sides import parse_runs, print_row
from rlhf.commands.evaluate import evaluate
from rlhf.commands.export import export
from rlhf.tracking.console import Display

RECIPES = Path(__file__).parents[1] / "recipes/methods"
# Each baseline is followed by its methods. A recipe's name may be followed by overrides.
RUNS = (
    *("ppo", "ma_rlhf", "hl_gauss", "process_ppo", "esrl", "remax", "reinforce_pp"),
    *("ppo_guessing", "archer", "dvpo"),
    *(
        "grpo",
        "rloo",
        "dr_grpo",
        "dapo",
        "gspo",
        "cispo",
        "oreal",
        "oreal rollout.samples_per_prompt=16",
        "cure",
        "t1",
    ),
    *("brevity", "text_mix", "gere", "recap"),
    *("sft", "alol", "dqo", "direct_advantage"),
)
AVERAGES = {"brevity, --average 0.2": False, "brevity, --average 0.2 --adaptive": True}
SUCCESSES = "sft, on the right samples only"


@dataclass(frozen=True)
class Result:
    before: float
    reward: float
    story_loss: float


def story_loss(model: Path) -> float:
    return evaluate(str(RECIPES / "pretrain.yaml"), [], str(model), 1, True, Display())["stories"]["sft/loss"]


def measure(model: Path, seed: int, before: float) -> Result:
    found = evaluate(str(RECIPES / "brevity.yaml"), [f"seed={seed}"], str(model), 1, True, Display())
    return Result(before, found["test"]["reward"], story_loss(model))


def train(name: str, seed: int, output: Path, *overrides: str) -> Result:
    name, *own = name.split()
    final = rlhf.train(
        RECIPES / f"{name}.yaml", [f"seed={seed}", f"output_dir={output}", *own, *overrides], local=True
    )
    first, *_, last = map(json.loads, final.with_name("metrics.jsonl").read_text().splitlines())
    return Result(first["eval/test/reward"], last["eval/test/reward"], story_loss(final))


def run(name: str, seed: int) -> dict[str, Result]:
    """With whatever else is derived from that recipe."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        scratch = Path(folder)
        found = {name: train(name, seed, scratch / "run")}
        if name == "brevity":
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
                found[title] = measure(averaged, seed, found[name].before)
        if name == "sft":
            lines = (RECIPES / "data/samples.jsonl").read_text().splitlines(keepends=True)
            (scratch / "right.jsonl").write_text(
                "".join(each for each in lines if json.loads(each)["reward"])
            )
            found[SUCCESSES] = train(name, seed, scratch / "right", f"data={scratch}/right.jsonl")
    return found


def main() -> None:
    arguments = parse_runs(__doc__, RUNS)
    print_row("Recipe", "Before", "After", "By seed", "Loss on stories", is_header=True)
    with ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool:
        pending = [[pool.submit(run, name, seed) for seed in arguments.seeds] for name in arguments.runs]
        for futures in pending:
            by_seed = [each.result() for each in futures]
            for title in by_seed[0]:
                before, rewards, losses = zip(*(astuple(each[title]) for each in by_seed), strict=True)
                means, spelled = (
                    (f"{fmean(row):.2f}" for row in (before, rewards)),
                    (f"{n:.2f}" for n in rewards),
                )
                print_row(title, *means, ", ".join(spelled), f"{fmean(losses):.3f}")


if __name__ == "__main__":
    main()
