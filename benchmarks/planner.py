"""The memory that `rlhf check` expects, beside the peak of the run itself, on a CPU."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import shapes
from benchmarks.memory import run_and_measure

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SHAPE, PROMPTS, STEPS = shapes.SHAPES["balanced"], 4, 2
LOCAL = "--local"
RUNS = {
    "135M, LoRA, on Ray": (SMALL, []),
    "360M, all weights, `--local`": (LARGER, ["model.lora=null", LOCAL]),
    "135M, all weights, two ZeRO-3 learners": (
        SMALL,
        ["model.lora=null", "cluster.learner={workers: 2, zero_stage: 3}"],
    ),
    "360M, Hydra-PPO, one copy, checkpointing, `--local`": (
        LARGER,
        ["algorithm=ppo", "rollout.one_copy=true", "train.activation_checkpointing=true", LOCAL],
    ),
    "GPT-2, LoRA, two ZeRO-2 learners": ("openai-community/gpt2", ["cluster.learner.workers=2"]),
}


def write_recipe(folder: Path, model: str) -> Path:
    prompts = shapes.random_texts(model, SHAPE.prompt_tokens, PROMPTS * STEPS)
    shapes.write_rows(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    (folder / "reward.py").write_text("def score(response):\n    return len(response) / 100\n")
    recipe = {
        "model": model,
        "data": {"train": "prompts.jsonl", "chat_template": False},
        "rewards": [{"function": "reward.py:score"}],
        "algorithm": "grpo",
        "rollout": {
            "prompts_per_step": PROMPTS,
            "samples_per_prompt": 4,
            "max_new_tokens": SHAPE.response_tokens,
            "ignore_eos": True,
        },
        "train": {"steps": STEPS},
        "tracking": {"wandb": "disabled"},
        "output_dir": "run",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def expected_gib(recipe: Path, settings: list[str]) -> float:
    """As a user would read it."""
    command = [sys.executable, "-m", "rlhf", "check", str(recipe), *(s for s in settings if s != LOCAL)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (row,) = re.findall(f"(?:{LOCAL if LOCAL in settings else 'with overheads'}) +(.*)", printed)
    return max(map(float, row.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the names of the runs to make")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print("| Run | Estimate | Measured | Error |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, (model, settings) in RUNS.items():
            if arguments.only in name:
                recipe = write_recipe(folder, model)
                expected = expected_gib(recipe, settings)
                command = [sys.executable, "-m", "rlhf", "train", str(recipe), *settings]
                peak = run_and_measure(command, folder / "log") / 2**30
                shutil.rmtree(folder / "run")
                print(
                    f"| {name} | {expected:.1f} GiB | {peak:.1f} GiB | {expected / peak - 1:+.0%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
