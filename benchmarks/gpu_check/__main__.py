"""Checks the invariants on CUDA, then times a GRPO step on random weights in the shape of Qwen2.5-0.5B."""

import argparse
import json
import os
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import torch

import rlhf
from benchmarks import floor
from benchmarks.gpu_check import timings
from benchmarks.gpu_check.invariants import check_invariants
from benchmarks.gpu_check.models import QWEN_0_5B, TINY, save_random_model
from benchmarks.gpu_check.plain_loop import plain_step_seconds
from benchmarks.shapes import Shape, grpo_recipe
from benchmarks.sides import Run, print_row, run_rlhf, run_trl
from rlhf.models.loading import default_device


@dataclass(frozen=True)
class Scale:
    sizes: dict[str, Any]
    dtype: torch.dtype
    shape: Shape
    long_reply: int


FULL = Scale(QWEN_0_5B, torch.bfloat16, Shape(256, 256, prompts=16), 16_000)
SMALL = Scale(TINY, torch.float32, Shape(16, 8, prompts=2), 1_200)


def invariants_hold(scratch: Path) -> bool:
    model, failures = save_random_model(scratch / "tiny", TINY, torch.float32), 0
    print_row("Invariant", "Found", "Bound", "Holds", is_header=True)
    for dtype in ("float32", "bfloat16"):
        for name, found, bound in check_invariants(model, dtype, scratch):
            print_row(f"{dtype}: {name}", f"{found:.2g}", bound, "yes" if found <= bound else "NO")
            failures += not found <= bound
    return not failures


def report_long_replies(model: str, scale: Scale) -> None:
    timings.peak_gpu_bytes()
    seconds, backbone = timings.long_update(model, scale.long_reply)
    peak = _gib(timings.peak_gpu_bytes())
    print(f"\nAn update on 2 replies of {scale.long_reply:,} tokens: {seconds:.2f} s, {peak}")
    ratio = timings.tree_over_rows(backbone, rows=8, length=scale.long_reply // 8)
    print(
        f"With nothing shared, {backbone.attention.__name__} takes {ratio:.2f} of the causal kernel's time.\n"
    )


def report_step(scratch: Path, model: str, scale: Scale, name: str) -> None:
    shape, device = scale.shape, default_device()
    recipe = grpo_recipe(scratch, model, shape, steps=3)
    timings.peak_gpu_bytes()
    plain = plain_step_seconds(model, shape, scale.dtype, device)
    sides = {"plain loop": (plain, timings.peak_gpu_bytes())}
    if find_spec("trl"):
        trl = run_trl(scratch, grpo_recipe(scratch, model, shape, steps=2), [shape.samples])[0]
        sides["TRL"] = trl.having_sampled(shape.response_tokens).seconds, int(trl.mean("gpu_bytes"))
    (scratch / "recipe.yaml").write_text(json.dumps(recipe | {"output_dir": "run"}))
    room = [f"rollout.cache_tokens={2 * shape.distinct_tokens}", "train.microbatch_tokens=16384"]
    with redirect_stdout(StringIO()):
        final = rlhf.train(
            scratch / "recipe.yaml", [*room, "rollout.engine=native", "tracking.wandb=disabled"], local=True
        )
    ours = Run(final.parent, timings.peak_gpu_bytes()).having_sampled(shape.response_tokens)
    sides["rlhf"] = ours.seconds, ours.peak_bytes

    print_row("Side", "Step", "Sampled tokens a second", "Speed over the plain loop", "Peak", is_header=True)
    for side, (seconds, peak) in sides.items():
        print_row(
            side,
            f"{seconds:.2f} s",
            f"{shape.sampled_tokens / seconds:,.0f}",
            f"{plain / seconds:.2f}",
            _gib(peak),
        )
    rate, origin = timings.peak_rate(name, scale.dtype, device)
    share = floor.update_flops(model, shape) / ours.mean("time/update") / rate
    print(f"\nModel FLOP utilisation in the update: {share:.1%} of a {origin} {rate / 1e12:.3g} TFLOP/s")


def report_colocated(scratch: Path, model: str, scale: Scale) -> None:
    if missing := [name for name in ("ray", "deepspeed", "vllm") if not find_spec(name)]:
        print(f"Colocated steps were skipped, for want of {' and '.join(missing)}.")
        return
    timings.peak_gpu_bytes()
    pool = {"gpus": 1} if torch.cuda.is_available() else {"cpus": os.cpu_count()}
    recipe = grpo_recipe(scratch, model, scale.shape, steps=3)
    recipe["cluster"] = {
        "pools": {"main": pool},
        "learner": {"pool": "main", "zero_stage": 2},
        "generator": {"pool": "main"},
    }
    recipe["rollout"] |= {"engine": "vllm", "vllm": {"enforce_eager": True}}  # compiling would take minutes
    run = run_rlhf(scratch, recipe).having_sampled(scale.shape.response_tokens)
    gap = run.mean("policy/logprob_gap")
    print(f"vLLM and ZeRO-2 in turn: {run.seconds:.2f} s a step, with a log-probability gap of {gap:.2g}")


def _gib(gpu_bytes: int) -> str:
    return f"{gpu_bytes / 2**30:.1f} GiB" if gpu_bytes else "no GPU memory"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model and batch, which a CPU can run")
    scale = SMALL if parser.parse_args().tiny else FULL
    if scale is FULL and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Install its CUDA build, or try the check itself with --tiny.")
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    print(f"On {name}, with torch {torch.__version__}. A fast path that is not used says so in a warning.\n")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if not invariants_hold(scratch):
            raise SystemExit(
                "An invariant does not hold. Train with model.fast_paths=false, and report this."
            )
        model = save_random_model(scratch / "model", scale.sizes, scale.dtype)
        report_long_replies(model, scale)
        report_step(scratch, model, scale, name)
        report_colocated(scratch, model, scale)


if __name__ == "__main__":
    main()
