"""Small tasks for a real model. Run this file to write their data.

cave       a sparse reward: four decisions must all be right, and nothing says which one was wrong
questions  credit across a dialogue: an early guess earns nothing, but its answer narrows the later ones
stories    forgetting: long replies, for which the quickstart's reward has no use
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
IS_SAFE = {"rope": True, "lamp": False, "coin": False, "bone": True, "ring": True, "key": False}
ROOMS, HIGHEST, GUESSES = 4, 5, 3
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


async def cave(task: rlhf.Task, policy: rlhf.Policy) -> float:
    """Any reply but a yes leaves the thing where it is."""
    messages, is_alive = [{"role": "system", "content": "You explore a cave. Answer Yes or No."}], True
    for thing in str(task.prompt).split():
        messages.append({"role": "user", "content": f"Will you take the {thing}?"})
        turn = await policy.chat(messages)
        messages.append(turn.message)
        is_alive &= turn.content.strip().lower().startswith("yes") == IS_SAFE[thing]
    return float(is_alive)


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


def colors(response: str, answer: str) -> float:
    """The first color that the reply names counts."""
    return float(re.findall("|".join(COLORS), response.lower())[:1] == [answer])


def write(name: str, rows: Iterable[dict[str, str]]) -> None:
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    dice = random.Random(0)
    caves = [{"prompt": " ".join(each)} for each in itertools.product(IS_SAFE, repeat=ROOMS)]
    stories = [
        {"prompt": "Tell a story.", "completion": " ".join(each)} for each in itertools.product(*STORIES)
    ]
    for name, rows in (("cave", caves), ("stories", stories)):
        dice.shuffle(rows)
        write(f"{name}-test", rows[:64])
        write(f"{name}-train", rows[64:])
    things = list(zip(THINGS.split(), itertools.cycle(COLORS)))
    for name, wordings in (("train", ASKED), ("test", HELD_OUT)):
        write(f"colors-{name}", ({"prompt": w.format(t), "answer": c} for w in wordings for t, c in things))


if __name__ == "__main__":
    main()
