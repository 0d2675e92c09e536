"""The stages of the GPU check. Each runs in a process of its own, and they share a scratch folder."""

import asyncio
import json
import os
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import transformers

import rlhf
from benchmarks import defaults
from benchmarks.gpu_check import timings
from benchmarks.gpu_check.invariants import check_invariants
from benchmarks.gpu_check.models import FIRST_WORD, QWEN, TINY, save_random_model
from benchmarks.gpu_check.plain_loop import plain_step
from benchmarks.gpu_check.sync import check_sync
from benchmarks.shapes import LORA_ALPHA, LORA_RANK, random_reward, write_rows
from benchmarks.sides import Run, print_row, run_rlhf, run_trl
from benchmarks.workload import Workload

_MEAN_OVER_MEDIAN = 1.25  # of the workload's replies


@dataclass(frozen=True)
class Job:
    """What a stage works on. The model and the prompts are made by the first stage that needs them."""

    scratch: Path
    size: str
    sizes: dict[str, Any]
    workload: Workload
    long_reply: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if torch.cuda.is_available() else torch.float32

    @property
    def model(self) -> str:
        if not (folder := self.scratch / self.size).exists():
            mean = int(_MEAN_OVER_MEDIAN * self.workload.median_reply)
            save_random_model(folder.with_name("partial"), self.sizes, self.dtype, mean)
            folder.with_name("partial").rename(folder)
            timings.peak_gpu_bytes()
        return str(folder)

    def prompts(self, steps: int) -> list[str]:
        tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(self.model), []
        for seed in range(steps):
            for context in self.workload.contexts(seed)[:: self.workload.samples]:
                prompts.append(str(tokenizer.decode(FIRST_WORD + context % (len(tokenizer) - FIRST_WORD))))
        return prompts

    def recipe(self, steps: int) -> dict[str, Any]:
        """It states the work, and leaves every setting of speed and memory at its default."""
        write_rows(self.scratch / "prompts.jsonl", [{"prompt": each} for each in self.prompts(steps)])
        return {
            "model": {"path": self.model, "lora": {"rank": LORA_RANK, "alpha": LORA_ALPHA}},
            "data": {"train": str(self.scratch / "prompts.jsonl"), "chat_template": False},
            "rewards": [{"function": f"{random_reward.__code__.co_filename}:random_reward"}],
            "algorithm": {"name": "grpo", "kl_coef": 0},
            "rollout": {
                "prompts_per_step": self.workload.prompts,
                "samples_per_prompt": self.workload.samples,
                "max_new_tokens": self.workload.max_new_tokens,
            },
            "train": {"steps": steps},
        }

    def report_step(self, side: str, seconds: float, mean_reply: float, peak_bytes: float) -> None:
        """Sides draw replies of different lengths, so they are compared by sampled tokens a second."""
        rate = mean_reply * self.workload.prompts * self.workload.samples / seconds
        print(f"{side}: {seconds:.2f} s a step, {rate:,.0f} sampled tokens a second, {_gib(peak_bytes)}")
        if side == "rlhf":
            (self.scratch / f"{self.size}.rate").write_text(str(rate))
        elif (ours := self.scratch / f"{self.size}.rate").exists():
            print(f"rlhf under --local is {float(ours.read_text()) / rate:.2f} times as fast.")


def invariants(job: Job) -> None:
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    print(f"On {name}, with torch {torch.__version__} and transformers {transformers.__version__}.\n")
    model, failures = save_random_model(job.scratch / "invariants", TINY, torch.float32), 0
    print_row("Invariant", "Found", "Bound", "Holds", is_header=True)
    for dtype in ("bfloat16", "float32"):
        for name, found, bound in check_invariants(model, dtype, job.scratch):
            print_row(f"{dtype}: {name}", f"{found:.2g}", bound, "yes" if found <= bound else "NO")
            failures += not found <= bound
    if failures:
        raise SystemExit("An invariant does not hold. Train with model.fast_paths=false, and report this.")


def parts(job: Job) -> None:
    """Decoding alone and an update alone, on the work that `make roofline` estimates."""
    recipe, workload = defaults.default_recipe(job.model), job.workload
    learner = defaults.make_learner(recipe)
    engine, versions = defaults.make_engine(recipe, learner, workload), iter((1, 2))
    print(f"On {workload}:")

    async def decode() -> float:
        await defaults.wake_with_weights(engine, learner, version := next(versions))
        start = time.perf_counter()
        rate = await workload.generate(engine, seed=version) / (time.perf_counter() - start)
        await engine.sleep()
        return rate

    first, second = asyncio.run(decode()), asyncio.run(decode())
    print(
        f"Decoding: {second:,.0f} tokens a second ({first:,.0f} at first), {_gib(timings.peak_gpu_bytes())}"
    )
    minibatch = defaults.policy_minibatch(recipe, workload)
    seconds = timings.seconds(lambda: learner.update("policy", minibatch, recipe.train.learning_rate))
    peak, (rate, origin) = timings.peak_gpu_bytes(), timings.peak_rate(job.dtype, learner.backbone.device)
    share = defaults.useful_flops(learner.backbone.model, workload) / seconds / rate
    print(f"Update: {seconds:.2f} s, {share:.1%} of a {origin} {rate / 1e12:.3g} TFLOP/s, {_gib(peak)}")


def step(job: Job) -> None:
    (recipe := job.scratch / "recipe.yaml").write_text(json.dumps(job.recipe(steps=3)))
    with redirect_stdout(StringIO()):
        output = f"output_dir={job.scratch / f'run-{job.size}'}"
        final = rlhf.train(recipe, [output, "tracking.wandb=disabled"], local=True)
    run = Run(final.parent, 0)
    peak = max(run.steps[-1].get(f"memory/{role}/gpu_gib", 0) for role in ("generator", "policy"))
    job.report_step("rlhf", run.seconds, run.mean("rollout/response_tokens"), peak * 2**30)
    print(f"The gap between sampler and learner is {run.mean('policy/logprob_gap'):.2g}.")


def plain(job: Job) -> None:
    seconds, mean_reply = plain_step(job.model, job.prompts(1), job.workload, job.dtype)
    job.report_step("A plain loop", seconds, mean_reply, timings.peak_gpu_bytes())


def long(job: Job) -> None:
    seconds, backbone = timings.long_update(job.model, job.long_reply)
    peak, kind = timings.peak_gpu_bytes(), backbone.tree_pass.attention.__name__
    print(f"An update on 2 replies of {job.long_reply:,} tokens: {seconds:.2f} s, {_gib(peak)}")
    ratio = timings.tree_over_rows(backbone, rows=8, length=job.long_reply // 8)
    print(f"With nothing shared, {kind} takes {ratio:.2f} of the causal kernel's time.")


def sync(job: Job) -> None:
    check_sync(2**28 if torch.cuda.is_available() else 2**20, str(job.scratch))


def trl(job: Job) -> None:
    if _has("trl"):
        (run,) = run_trl(job.scratch, job.recipe(steps=2), [job.workload.samples])
        job.report_step("TRL", run.seconds, run.mean("rollout/response_tokens"), run.mean("gpu_bytes"))


def colocated(job: Job) -> None:
    if _has("ray", "deepspeed", "vllm"):
        pool = {"gpus": 1} if torch.cuda.is_available() else {"cpus": os.cpu_count()}
        recipe = job.recipe(steps=3)
        recipe["cluster"] = {"pools": {"main": pool}, "learner": {"zero_stage": 2}}
        recipe["rollout"] |= {"engine": "vllm"}
        run = run_rlhf(job.scratch, recipe)
        job.report_step("vLLM and ZeRO-2 on Ray", run.seconds, run.mean("rollout/response_tokens"), 0)
        print(f"The gap between sampler and learner is {run.mean('policy/logprob_gap'):.2g}.")
        print(*(line for line in run.output.with_name("log").open() if "warning:" in line), sep="", end="")


def _has(*packages: str) -> bool:
    if missing := [name for name in packages if not find_spec(name)]:
        print(f"Skipped, for want of {' and '.join(missing)}.")
    return not missing


def _gib(gpu_bytes: float) -> str:
    return f"a peak of {gpu_bytes / 2**30:.1f} GiB" if gpu_bytes else "no GPU memory measured"


STAGES = {each.__name__: each for each in (invariants, parts, step, plain, long, sync, trl, colocated)}


def tiny_job(scratch: Path, size: str = "tiny") -> Job:
    return Job(scratch, size, TINY, Workload(2, 4, (4, 12), 4, 8, int(TINY["vocab_size"])), long_reply=600)


def main(stage: str, folder: str, *flags: str) -> None:
    (name, _, size), scratch = stage.partition("-"), Path(folder)
    if not (flags or torch.cuda.is_available()):
        (scratch / "no-gpu").touch()
        raise SystemExit("torch sees no GPU. Install its CUDA build, or try the check itself with --tiny.")
    transformers.logging.disable_progress_bar()
    full = Job(scratch, size, QWEN.get(size, TINY), Workload(), long_reply=16_000)
    STAGES[name](tiny_job(scratch, size) if flags else full)


if __name__ == "__main__":
    main(*sys.argv[1:])
