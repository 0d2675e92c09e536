"""Writes the pipeline's data/: reviews to imitate, pairs that prefer the favourable one, and prompts.

Give two JSON Lines files, for training and held out, whose rows have a `text` and a `label` of 1
(favourable) or 0. Without them it makes sentences from templates, which serve to try the pipeline.
"""

import argparse
import json
import random
from pathlib import Path

Reviews = list[tuple[str, int]]

OPENING = "Review:"
SUBJECTS = ("the film", "the story", "the acting", "the script", "the music", "the ending", "the cast")
LINKS = ("is", "was", "feels", "turns out", "seems")
VERDICTS = (
    ("dull", "tedious", "clumsy", "lifeless", "awful", "silly", "boring", "weak"),
    ("moving", "wonderful", "clever", "charming", "superb", "funny", "beautiful", "gripping"),
)


def from_templates() -> tuple[Reviews, Reviews]:
    reviews = [
        (f"{subject} {link} {first} and {second} .", label)
        for label, verdicts in enumerate(VERDICTS)
        for subject in SUBJECTS
        for link in LINKS
        for first in verdicts
        for second in verdicts
        if first != second
    ]
    random.Random(0).shuffle(reviews)
    return reviews[256:], reviews[:256]


def from_file(path: Path) -> Reviews:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [(row["text"], row["label"]) for row in rows]


def write(reviews: Reviews, part: str, folder: Path) -> None:
    """Each review is in at most one pair."""
    random.Random(0).shuffle(reviews)
    good, bad = ([f" {text}" for text, label in reviews if label == wanted] for wanted in (1, 0))
    files = {
        "reviews": [{"prompt": OPENING, "completion": f" {text}"} for text, _ in reviews],
        "pairs": [{"prompt": OPENING, "chosen": a, "rejected": b} for a, b in zip(good, bad, strict=False)],
        "prompts": [{"prompt": " ".join([OPENING, *text.split()[:2]])} for text, _ in reviews],
    }
    for name, rows in files.items():
        (folder / f"{name}-{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE")
    parser.add_argument("--folder", type=Path, default=Path(__file__).with_name("data"))
    arguments = parser.parse_args()
    if len(arguments.files) not in (0, 2):
        parser.error("give two files, for training and held out, or none")
    parts = [from_file(file) for file in arguments.files] or from_templates()
    arguments.folder.mkdir(exist_ok=True)
    for name, part in zip(("train", "test"), parts, strict=True):
        write(part, name, arguments.folder)
