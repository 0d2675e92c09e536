"""Peak memory and step time of SFT and of seven ways to do RLHF, on one model and the same tokens.

Each runs alone in one process, in one-copy mode, so that only the roles differ.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import shapes
from benchmarks.memory import run_and_measure
from rlhf.recipe.presets import merge

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHAPE, EPISODES = shapes.SHAPES["balanced"], 4
FULL = {"model": {"lora": None}}


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_bytes: int
    parameters: int


def methods(folder: Path) -> dict[str, dict[str, Any]]:
    def reward(name: str, placement: str = "auto") -> dict[str, Any]:
        return {"rewards": [{"model": str(folder / name), "placement": placement}]}

    apart = {"reference": {"placement": "separate"}, "critic": {"placement": "separate"}}
    one_group = {"prompts_per_step": 1, "samples_per_prompt": EPISODES}
    return {
        "SFT, full weights": {"algorithm": "sft", "data": {"train": str(folder / "pairs.jsonl")}, **FULL},
        "PPO, four models": {"algorithm": "ppo", **FULL, **reward("merged_reward")},
        "PPO, separate LoRA models": {
            "algorithm": "ppo",
            **apart,
            **reward("reward_model/final", "separate"),
        },
        "Hydra-PPO": {"algorithm": "ppo", **reward("reward_model/final")},
        "Hydra-PPO after hydra_sft": {
            "algorithm": "ppo",
            "model": {"path": str(folder / "hydra_sft/final")},
            **reward("hydra_sft/final"),
        },
        "DVPO, full weights": {"algorithm": "dvpo", **FULL, "critic": str(folder / "merged_value")},
        "ReMax, full weights": {"algorithm": "remax", **FULL, **reward("merged_reward")},
        "GRPO, LoRA, one group": {"algorithm": "grpo", "rollout": one_group, **reward("reward_model/final")},
    }


def train(folder: Path, name: str, model: str, steps: int, settings: dict[str, Any]) -> int:
    recipe = {
        "model": {"path": model},
        "data": {"train": str(folder / "prompts.jsonl"), "chat_template": False},
        "rollout": {
            "prompts_per_step": EPISODES,
            "max_new_tokens": SHAPE.response_tokens,
            "ignore_eos": True,
            "one_copy": True,
        },
        "train": {"steps": steps},
        "tracking": {"wandb": "disabled"},
        "output_dir": name,
    }
    (folder / "recipe.yaml").write_text(json.dumps(merge(recipe, settings)))
    return rlhf(folder, "train", folder / "recipe.yaml", "--local")


def rlhf(folder: Path, *arguments: object) -> int:
    return run_and_measure([sys.executable, "-m", "rlhf", *map(str, arguments)], folder / "log")


def prepare(folder: Path, model: str, steps: int) -> None:
    """Prompts, replies of the sampled length, and reward and value models after one small step."""
    count = steps * EPISODES
    prompts = shapes.random_texts(model, SHAPE.prompt_tokens, count)
    replies = shapes.random_texts(model, SHAPE.response_tokens - 1, 2 * count, seed=1)  # an end token follows
    pairs = zip(prompts, replies[::2], replies[1::2], strict=True)
    shapes.write_rows(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    shapes.write_rows(
        folder / "pairs.jsonl", [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in pairs]
    )
    settings = {"data": {"train": str(folder / "pairs.jsonl")}, "rollout": {"prompts_per_step": 1}}
    train(folder, "hydra_sft", model, 1, {"algorithm": "hydra_sft", **settings})
    for kind in ("reward", "value"):
        train(folder, f"{kind}_model", model, 1, {"algorithm": f"{kind}_model", **settings})
        rlhf(folder, "export", folder / f"{kind}_model", folder / f"merged_{kind}", "--merge")


def measure(folder: Path, model: str, steps: int, settings: dict[str, Any]) -> Result:
    peak = train(folder, "run", model, steps, settings)
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    if not all(line["train/episodes"] == EPISODES and line["policy/grad_norm"] > 0 for line in lines):
        raise SystemExit(f"{settings} did not do the stated work: {lines}")
    shutil.rmtree(folder / "run")
    held = re.findall(r"holds ([\d,]+) weights", (folder / "log").read_text())
    seconds = statistics.mean(line["time/step"] for line in lines[1:])
    return Result(seconds, peak, sum(int(count.replace(",", "")) for count in held))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one to warm up")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    lengths = f"{SHAPE.prompt_tokens} + {SHAPE.response_tokens}"
    print(f"{arguments.model}, fp32, {EPISODES} episodes of {lengths} tokens\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder, steps = Path(scratch), arguments.steps + 1
        prepare(folder, arguments.model, steps)
        results = {}
        for name, settings in methods(folder).items():
            results[name] = measure(folder, arguments.model, steps, settings)
            print(f"{name}: {results[name]}", file=sys.stderr, flush=True)
    print("| Method | Models held | Peak | Step | Memory over SFT | Memory over PPO | Time over PPO |")
    print("| --- " * 7 + "|")
    sft, ppo, *_ = results.values()
    for name, result in results.items():
        ratios = (
            result.peak_bytes / sft.peak_bytes,
            result.peak_bytes / ppo.peak_bytes,
            result.seconds / ppo.seconds,
        )
        cells = [
            name,
            f"{result.parameters / sft.parameters:.2f}",
            f"{result.peak_bytes / 2**30:.1f} GiB",
            f"{result.seconds:.1f} s",
        ]
        print("| " + " | ".join([*cells, *(f"{ratio:.2f}" for ratio in ratios)]) + " |")


if __name__ == "__main__":
    main()
