"""The controller's own time for a PPO step. SIMULATED workers exchange full-size arrays with it through Ray.

The controller runs the real loop: prompts, requests, a reward function in its own process, the KL penalty,
GAE, whitening, dealing to ranks, metrics and the episode log. Its time is the CPU time of all its threads.
"""

import argparse
import asyncio
import cProfile
import json
import resource
import statistics
import tempfile
import time
from contextlib import AsyncExitStack, nullcontext, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.shapes import MODEL, random_texts, write_rows
from benchmarks.simulated import SimulatedRuntime
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.cluster.faults import RestartBudget
from rlhf.planning.plan import Plan, make_plan
from rlhf.recipe.loading import load_recipe
from rlhf.tracking.console import Display
from rlhf.tracking.metrics import Metrics
from rlhf.training.assembly import Assembly
from rlhf.training.launch import runtime_for
from rlhf.training.stopping import StopSignal

TOKENS, PROMPT_TOKENS, LEARNERS, GENERATORS, TIMED_STEPS = 4096, 256, 4, 2, 2
REWARD = "def score(response):\n    return len(response) % 7\n"


class _Enough(Exception):
    pass


class Timer(Display):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def say(self, text: str, style: str = "") -> None:
        pass

    def print_sample(self) -> None:
        pass

    def show_step(self, step: int, metrics: Metrics) -> None:
        self.times.append(time.process_time())
        if step > TIMED_STEPS:
            raise _Enough


def plan_for(folder: Path, episodes: int, samples: int) -> Plan:
    texts = random_texts(MODEL, PROMPT_TOKENS, episodes // samples * (TIMED_STEPS + 1))  # none comes twice
    write_rows(folder / "prompts.jsonl", [{"prompt": each} for each in texts])
    (folder / "reward.py").write_text(REWARD)
    recipe = {
        "model": MODEL,
        "data": {"train": "prompts.jsonl", "chat_template": False},
        "rewards": [{"function": "reward.py:score"}],
        "algorithm": "ppo",
        "rollout": {
            "prompts_per_step": episodes // samples,
            "samples_per_prompt": samples,
            "max_new_tokens": TOKENS - PROMPT_TOKENS,
        },
        "tracking": {"wandb": "disabled"},
        "cluster": {"learner": {"workers": LEARNERS}, "generator": {"replicas": GENERATORS}},
        "output_dir": f"run-{episodes}",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return make_plan(load_recipe(folder / "recipe.yaml"))


async def seconds_per_step(plan: Plan, runtime: Any, profile: str | None) -> float:
    timer, folder = Timer(), RunFolder(plan.recipe, "")
    restart_budget = RestartBudget(plan.recipe.recovery, folder.newest_checkpoint, print)
    async with AsyncExitStack() as stack:
        stack.enter_context(folder.lock.held())
        loop = await Assembly(plan, runtime, restart_budget, timer, False, stack).loop(
            folder, None, StopSignal()
        )
        profiler = cProfile.Profile() if profile else None
        with suppress(_Enough), profiler or nullcontext():
            await loop.run()
        if profiler and profile:
            profiler.dump_stats(profile)
    return statistics.mean(later - earlier for earlier, later in pairwise(timer.times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs="+", default=[816, 2048, 4096, 8192])
    parser.add_argument("--samples", type=int, default=8, help="of each prompt")
    parser.add_argument("--profile", metavar="FILE", help="for pstats; it slows what it measures")
    arguments = parser.parse_args()
    print("| Episodes | Tokens | Controller | Per million tokens | Its peak memory |\n" + "| --- " * 5 + "|")
    for episodes in arguments.episodes:
        with tempfile.TemporaryDirectory() as scratch:
            plan, millions = plan_for(Path(scratch), episodes, arguments.samples), episodes * TOKENS / 1e6
            with runtime_for(plan, False, Timer()) as runtime:
                seconds = asyncio.run(seconds_per_step(plan, SimulatedRuntime(runtime), arguments.profile))
        cells = f"{episodes:,}", f"{millions:.1f} million", f"{seconds:.2f} s", f"{seconds / millions:.3f} s"
        print(
            f"| {' | '.join(cells)} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
