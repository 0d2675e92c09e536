"""Counting in pictures. Run this file to draw the data; the recipe uses its reward.

Every row has the same question, so only the image tells one answer from another.
"""

import json
import random
import re
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "How many red circles are there?"
SIZES = {"train": 80, "test": 50}
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_GRID, _CELL = 4, 64


def counted(response: str, answer: str) -> bool:
    """Whether the reply has one number, in digits or as a word, and that is the right one."""
    found = re.findall(rf"\d+|\b(?:{'|'.join(_WORDS)})\b", response.lower())
    return found in ([answer], [_WORDS[int(answer)]])


def draw(red: int, choose: random.Random) -> Image.Image:
    """That many red circles, among one to three blue ones."""
    image = Image.new("RGB", (_GRID * _CELL, _GRID * _CELL), "white")
    colours = ["red"] * red + ["blue"] * choose.randint(1, 3)
    for colour, cell in zip(colours, choose.sample(range(_GRID**2), len(colours)), strict=True):
        x, y = (_CELL * (each + 0.5) + choose.randint(-8, 8) for each in divmod(cell, _GRID))
        ImageDraw.Draw(image).circle((x, y), choose.randint(14, 20), colour)
    return image


def main() -> None:
    (folder := Path(__file__).with_name("data")).mkdir(exist_ok=True)
    choose = random.Random(0)
    for split, size in SIZES.items():
        rows = [
            {"prompt": QUESTION, "image": f"{split}-{n}.png", "answer": str(1 + n % 5)} for n in range(size)
        ]
        for row in rows:
            draw(int(row["answer"]), choose).save(folder / row["image"])
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
