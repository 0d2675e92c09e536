"""Times one GRPO step of rlhf and of TRL's GRPOTrainer, in turn, on the CPU."""

import argparse
import os
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import floor
from benchmarks.shapes import MODEL, SHAPES, Shape, grpo_recipe
from benchmarks.sides import fastest_microbatch, print_row, run_rlhf, run_trl

_TRL_MICROBATCH_TOKENS = range(300, 2400)
_LEAN = ("--local", "rollout.one_copy=true", "train.activation_checkpointing=true")


def compare(scratch: Path, model: str, shape: Shape, steps: int, trl_steps: int) -> list[object]:
    length, tokens = shape.prompt_tokens + shape.response_tokens, shape.response_tokens
    sizes = [size for size in (1, 2, 4, 8) if size * length in _TRL_MICROBATCH_TOKENS]
    size, tried = fastest_microbatch(
        scratch, grpo_recipe(scratch, model, replace(shape, prompts=1), 1), sizes
    )
    ours = run_rlhf(scratch, grpo_recipe(scratch, model, shape, 1 + steps)).having_sampled(tokens)
    (trl,) = run_trl(scratch, grpo_recipe(scratch, model, shape, 1 + trl_steps), [size])
    trl.having_sampled(tokens)
    local = run_rlhf(scratch, grpo_recipe(scratch, model, shape, 2), "--local").having_sampled(tokens)
    lean = run_rlhf(scratch, grpo_recipe(scratch, model, shape, 1), *_LEAN).having_sampled(tokens)
    rate = floor.best_flops_per_second()
    return [
        f"{trl} at {size}",
        ours,
        f"{trl.seconds / ours.seconds:.2f}",
        f"{ours.overhead:.1%}",
        *(f"{run} ({run.peak_bytes / trl.peak_bytes:.2f})" for run in (local, lean)),
        f"{floor.step_flops(model, shape) / rate:.1f} s at {rate / 1e9:.0f} GFLOP/s",
        tried,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps on Ray, after one to warm up")
    parser.add_argument("--trl-steps", type=int, default=1, help="the same for TRL")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{arguments.model}, fp32, {torch.get_num_threads()} threads, {versions}\n")
    ours = "rlhf on Ray", "Speed over TRL", "Overhead", "`--local`", "One copy, checkpointing"
    print_row("Shape", "TRL", *ours, "Floor", "TRL's micro-batches, on one prompt", is_header=True)
    for name in arguments.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            cells = compare(
                Path(scratch), arguments.model, SHAPES[name], arguments.steps, arguments.trl_steps
            )
            print_row(f"{name}, {SHAPES[name].prompt_tokens} + {SHAPES[name].response_tokens}", *cells)


if __name__ == "__main__":
    main()
