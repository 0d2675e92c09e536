"""Writes train.jsonl and test.jsonl: neutral openings of a review, of which 64 are held out."""

import json
import random
from pathlib import Path

SUBJECTS = [
    "movie",
    "film",
    "story",
    "plot",
    "acting",
    "cast",
    "script",
    "ending",
    "music",
    "book",
    "show",
    "sequel",
    "game",
    "album",
    "series",
    "dialogue",
    "direction",
    "first half",
    "main character",
    "whole thing",
]
FRAMES = (
    "The {} was",
    "The {} is",
    "I thought the {}",
    "I found the {}",
    "Overall, the {}",
    "In my opinion, the {}",
    "To be honest, the {}",
    "For me, the {}",
    "As for the {}, it",
    "My friends said the {}",
    "Critics called the {}",
    "In the end, the {}",
)

if __name__ == "__main__":
    rows = [{"prompt": frame.format(subject)} for frame in FRAMES for subject in SUBJECTS]
    random.Random(0).shuffle(rows)
    for name, part in {"test": rows[:64], "train": rows[64:]}.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
