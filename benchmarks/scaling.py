"""How a GRPO step's time and memory grow with ten times the batch, and with ten times the length."""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.floor import attention_flops, step_flops
from benchmarks.shapes import MODEL, Shape, grpo_recipe
from benchmarks.sides import print_row, run_rlhf

BASE = Shape(prompt_tokens=32, response_tokens=32, prompts=2)
LARGER = [replace(BASE, prompts=20), replace(BASE, prompt_tokens=320, response_tokens=320)]


def main() -> None:
    print_row("Prompts", "Tokens", "Step", "Time", "Arithmetic", "Memory", is_header=True)
    flops = {shape: step_flops(MODEL, shape) + attention_flops(MODEL, shape) for shape in (BASE, *LARGER)}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        # Only the short run warms up, which if anything overstates the growth.
        recipes = {shape: grpo_recipe(scratch, MODEL, shape, 4 if shape == BASE else 1) for shape in flops}
        runs = {shape: run_rlhf(scratch, recipe, "--local") for shape, recipe in recipes.items()}
        for shape, run in runs.items():
            base = runs[BASE]
            growth = run.seconds / base.seconds, flops[shape] / flops[BASE], run.peak_bytes / base.peak_bytes
            tokens = f"{shape.prompt_tokens} + {shape.response_tokens}"
            print_row(
                shape.prompts,
                tokens,
                run.having_sampled(shape.response_tokens),
                *(f"{x:.1f}" for x in growth),
            )


if __name__ == "__main__":
    main()
