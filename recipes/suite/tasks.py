"""Small tasks for a real model. Run this file to write their data.

cave       a sparse reward: six decisions must all be right, and nothing says which one was wrong
questions  credit across a dialogue: an early guess earns nothing, but its answer narrows the later ones
stories    forgetting: long replies, for which a reward for brevity has no use
colors     experience: the color of each of my things is written nowhere, and only a right guess shows it
"""

import itertools
import json
import random
import re
from collections.abc import Iterable
from pathlib import Path

import rlhf

FOLDER = Path(__file__).with_name("data")
ROOMS, HIGHEST, GUESSES = 6, 5, 3
COLORS = ("red", "blue", "green", "black")
THINGS = "kite bicycle umbrella teapot sofa guitar wallet tractor pillow ladder helmet candle"
ASKED = (
    "What color is my {}?",
    "Guess the color of my {}.",
    "Name the color of my {}.",
    "My {} has which color?",
)
HELD_OUT = (
    "Which color is the {} that I own?",
    "I have a {}. What is its color?",
    "Say what color my {} is.",
)
STORIES = (
    ("The baker", "A sailor", "My aunt", "The old king", "Our teacher", "A young fox"),
    ("walked slowly", "hurried", "came back", "set off", "rode"),
    ("to the harbour", "through the forest", "across the bridge", "into the village"),
    ("before the sun rose.", "and sang all the way.", "while the rain fell.", "with a heavy basket."),
)


class Cave:
    """In each room one of two doors is safe. The first room is shown as an example."""

    def reset(self, seed: int) -> list[dict[str, str]]:
        self.dice, self.rooms, self.is_alive = random.Random(seed), 0, True
        return [
            {"role": "system", "content": "Name the safe door."},
            {"role": "user", "content": "Safe: white. Trap: gold."},
            {"role": "assistant", "content": "white"},
            {"role": "user", "content": self._enter()},
        ]

    def step(self, action: str) -> tuple[str, float, bool]:
        self.is_alive &= action.strip().lower() == self.safe
        is_out = self.rooms == ROOMS
        return self._enter(), float(is_out and self.is_alive), is_out

    def _enter(self) -> str:
        self.rooms += 1
        self.safe, trap = self.dice.sample(COLORS, 2)
        return " ".join(self.dice.sample([f"Safe: {self.safe}.", f"Trap: {trap}."], 2))


async def questions(task: rlhf.Task, policy: rlhf.Policy) -> float:
    """Twenty questions at its smallest. Only a search that halves the numbers always ends in time."""
    secret = random.Random(task.row["seed"]).randint(1, HIGHEST)
    messages = [{"role": "system", "content": "Answer with one digit."}]
    hint = f"Which of 1 to {HIGHEST} is my number?"
    for _ in range(GUESSES):
        messages.append({"role": "user", "content": hint})
        turn = await policy.chat(messages)
        messages.append(turn.message)
        if not (guess := re.search(r"\d", turn.content)):
            return 0.0
        if int(guess[0]) == secret:
            return 1.0
        hint = "Higher." if int(guess[0]) < secret else "Lower."
    return 0.0


def brevity(response_tokens: int) -> float:
    return 1 - response_tokens / 16


def colors(response: str, answer: str) -> float:
    """The first color that the reply names counts."""
    return float(re.findall("|".join(COLORS), response.lower())[:1] == [answer])


def write(name: str, rows: Iterable[dict[str, str]]) -> None:
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    stories = [{"prompt": "Tell a story.", "completion": " ".join(e)} for e in itertools.product(*STORIES)]
    random.Random(0).shuffle(stories)
    write("stories-test", stories[:64])
    write("stories-train", stories[64:])
    things = list(zip(THINGS.split(), itertools.cycle(COLORS)))
    for name, wordings in (("train", ASKED), ("test", HELD_OUT)):
        write(f"colors-{name}", ({"prompt": w.format(t), "answer": c} for w in wordings for t, c in things))


if __name__ == "__main__":
    main()
