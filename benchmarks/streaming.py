"""Episodes per second at each staleness, for an agent whose tool has a long-tailed latency.

A first run with an instant tool gives a step's compute. The latencies are log-normal, and are scaled so that
a batch's slowest call takes that long on average. So most calls are far shorter. Every run has the same ones.
"""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import rlhf
from benchmarks.memory import run_and_measure
from benchmarks.shapes import MODEL, rlhf_train

PROMPTS, SAMPLES, TOKENS, SPREAD = 3, 4, 8, 1.0
_calls = Counter[int]()


def latency(seed: int, sample: int) -> float:
    return float(np.random.default_rng([seed, sample]).lognormal(0, SPREAD))


async def agent(task: rlhf.Task, policy: rlhf.Policy, scale: float) -> float:
    seed = task.row["seed"]
    sample, _calls[seed] = _calls[seed], _calls[seed] + 1
    messages = [{"role": "user", "content": f"Look up record {seed}."}]
    first = await policy.chat(messages)
    await asyncio.sleep(scale * latency(seed, sample))
    await policy.chat([*messages, first.message, {"role": "user", "content": "It was found."}])
    return float(np.random.default_rng([sample, seed]).random())  # never ties, so nothing is skipped


def run(folder: Path, steps: int, staleness: int, scale: float, apart: bool) -> list[dict[str, float]]:
    name = f"{staleness}-{scale}"
    recipe = {
        "model": MODEL,
        "data": {"train": f"seeds:0..{steps * PROMPTS}", "shuffle": False},
        "agent": {"function": f"{__file__}:agent", "options": {"scale": scale}},
        "algorithm": {"name": "grpo", "kl_coef": 0.0},
        "rollout": {
            "prompts_per_step": PROMPTS,
            "samples_per_prompt": SAMPLES,
            "max_new_tokens": TOKENS,
            "ignore_eos": True,
            "max_staleness": staleness,
        },
        "train": {"steps": steps, "learning_rate": 1e-5, "checkpoint_every": 0},
        "tracking": {"wandb": "disabled"},
        "output_dir": name,
    }
    if apart:
        roles, cores = ("learner", "generator"), (os.cpu_count() or 2) // 2
        pools = {role: {"cpus": cores} for role in roles}
        recipe["cluster"] = {"pools": pools, **{role: {"pool": role} for role in roles}}
    run_and_measure(rlhf_train(folder, recipe), folder / "log")
    return list(map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--apart", action="store_true", help="give learner and generator a pool each")
    steps, apart = (arguments := parser.parse_args()).steps, arguments.apart
    calls = np.array([latency(seed, n) for seed in range(steps * PROMPTS) for n in range(SAMPLES)])
    with tempfile.TemporaryDirectory() as scratch:
        compute = statistics.mean(line["time/step"] for line in run(Path(scratch), 5, 0, 0.0, apart)[1:])
        scale = float(compute / calls.reshape(steps, -1).max(1).mean())
        median, longest = scale * np.median(calls), scale * calls.max()
        print(f"Compute: {compute:.1f} s a step. Calls: median {median:.1f} s, longest {longest:.1f} s.")
        times = "Step | Collecting | Learning | Waiting for weights"
        print(f"| Staleness | {times} | Episodes a second | Over staleness 0 | Mean age |")
        print("| --- " * 8 + "|")
        seconds = []
        for staleness in (0, 1, 2):
            lines = run(Path(scratch), steps, staleness, scale, apart)
            names = (
                "time/step",
                "time/rollout",
                "time/update",
                "time/transfer",
                "time/probe",
                "rollout/staleness",
            )
            step, waiting, learning, transfer, probe, age = (
                statistics.mean(line.get(name, 0) for line in lines) for name in names
            )
            seconds.append(step)
            times = " | ".join(f"{each:.1f} s" for each in (step, waiting, learning))
            times += f" | {(transfer + probe) / step:.1%}"
            rate, gain = PROMPTS * SAMPLES / step, seconds[0] / step
            print(f"| {staleness} | {times} | {rate:.2f} | {gain:.2f} | {age:.1f} |", flush=True)


if __name__ == "__main__":
    main()
