"""A GRPO step on episodes of eight turns, on Ray, with prefixes shared and with sharing switched off.

TRL's tool loop goes on only while the model writes calls, which this model's template has no form for.
"""

import random
import tempfile
from pathlib import Path

import rlhf
from benchmarks.shapes import MODEL, Shape, grpo_recipe
from benchmarks.sides import print_row, run_rlhf

TURNS, SHAPE = 8, Shape(prompt_tokens=128, response_tokens=8, prompts=1)


async def agent(task: rlhf.Task, policy: rlhf.Policy) -> None:
    messages = task.messages
    for _ in range(TURNS):
        turn = await policy.chat(messages)
        messages += [
            turn.message,
            {"role": "user", "content": f"It returned {random.randrange(1000, 9999)}."},
        ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        recipe = grpo_recipe(Path(folder), MODEL, SHAPE, steps=2)
        recipe["agent"] = {"function": f"{__file__}:agent", "max_turns": TURNS}
        recipe["data"]["chat_template"] = "auto"
        off, on = (run_rlhf(Path(folder), recipe, shared=shared) for shared in (False, True))
        print_row("Sharing", "Step", "Generating", "Learning", "Speed over off", is_header=True)
        for name, run in {"off": off, "on": on}.items():
            run.having_sampled(TURNS * SHAPE.response_tokens)
            phases = (f"{run.mean(f'time/{phase}'):.1f} s" for phase in ("rollout", "update"))
            print_row(name, run, *phases, f"{off.seconds / run.seconds:.2f}")


if __name__ == "__main__":
    main()
