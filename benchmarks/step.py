"""Times one GRPO step of rlhf on Ray and of TRL's GRPOTrainer, in turn, on the CPU."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import floor, shapes
from benchmarks.memory import run_and_measure
from benchmarks.shapes import SHAPES, Shape


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_bytes / 2**30:.1f} GiB"


def run_rlhf(model: str, prompts: Path, shape: Shape, steps: int, flags: list[str]) -> Result:
    output, recipe_file = prompts.with_name("rlhf"), prompts.with_name("recipe.yaml")
    recipe = {
        "model": {"path": model, "lora": {"rank": shapes.LORA_RANK, "alpha": shapes.LORA_ALPHA}},
        "data": {"train": str(prompts), "chat_template": False},
        "rewards": [{"function": f"{shapes.__file__}:random_reward"}],
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "rollout": {
            "prompts_per_step": shapes.PROMPTS,
            "samples_per_prompt": shapes.SAMPLES,
            "max_new_tokens": shape.response_tokens,
            "ignore_eos": True,
        },
        "train": {"steps": steps, "learning_rate": shapes.LEARNING_RATE},
        "tracking": {"wandb": "disabled"},
        "output_dir": str(output),
    }
    recipe_file.write_text(json.dumps(recipe))
    return _measure(["rlhf", "train", recipe_file, *flags], output, shape)


def run_trl(model: str, prompts: Path, shape: Shape, steps: int, microbatch: int) -> Result:
    output = prompts.with_name(f"trl-{microbatch}")
    return _measure(
        ["benchmarks.trl_side", model, prompts, output, shape.response_tokens, steps, microbatch],
        output,
        shape,
    )


def _measure(module_and_arguments: list[object], output: Path, shape: Shape) -> Result:
    peak = run_and_measure(
        [sys.executable, "-m", *map(str, module_and_arguments)], output.with_suffix(".log")
    )
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    if not all(
        s["rollout/response_tokens"] == shape.response_tokens and s["policy/grad_norm"] > 0 for s in steps
    ):
        raise SystemExit(f"{output.name} did not do the stated work: {steps}")
    return Result(statistics.mean(step["time/step"] for step in steps[1:]), peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--model", default=shapes.MODEL)
    parser.add_argument("--local", action="store_true", help="run rlhf without Ray")
    parser.add_argument(
        "--trl-microbatch",
        type=int,
        nargs="+",
        default=[4],
        help="episodes; with several, TRL's fastest counts",
    )
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    model, steps, rate = arguments.model, arguments.steps + 1, floor.best_flops_per_second()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(
        f"{model}, fp32, {torch.get_num_threads()} threads, {versions}; best rate {rate / 1e9:.0f} GFLOP/s\n"
    )
    print("| Shape | TRL | rlhf | Speed over TRL | Memory over TRL | Floor | Floor's speed over TRL |")
    print("| --- " * 7 + "|", flush=True)
    for name in arguments.shapes:
        shape = SHAPES[name]
        with tempfile.TemporaryDirectory() as folder:
            prompts = Path(folder) / "prompts.jsonl"
            texts = shapes.random_texts(model, shape.prompt_tokens, steps * shapes.PROMPTS)
            shapes.write_rows(prompts, [{"prompt": text} for text in texts])
            ours = run_rlhf(model, prompts, shape, steps, ["--local"] if arguments.local else [])
            tried = {size: run_trl(model, prompts, shape, steps, size) for size in arguments.trl_microbatch}
        trl, least = (
            min(tried.values(), key=lambda result: result.seconds),
            floor.step_flops(model, shape) / rate,
        )
        cells = [
            f"{name}, {shape.prompt_tokens} + {shape.response_tokens}",
            "; ".join(f"{result} at {size}" for size, result in tried.items()) if len(tried) > 1 else trl,
            ours,
            f"{trl.seconds / ours.seconds:.2f}",
            f"{ours.peak_bytes / trl.peak_bytes:.2f}",
            f"{least:.1f} s",
            f"{trl.seconds / least:.1f}",
        ]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
