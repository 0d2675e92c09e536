"""Writes calls.jsonl, which shows the format of commands but not which ones answer a question.

Each turn draws any command that accepts the last word seen, whatever was asked.
"""

import json
import random
from pathlib import Path

from phone import CITIES, DAYS, NAMES, Phone

SEEDS = range(100_000, 100_320)  # apart from those of training and evaluation


def wander(seed: int) -> list[dict[str, str]]:
    phone, dice = Phone(), random.Random(-seed)
    messages, word = phone.reset(seed), phone.subject
    while True:
        commands = [f"calendar {word}"] * (word in DAYS) + [f"weather {word}"] * (word in CITIES)
        commands += [f"contacts {word}", f"text {word}"] * (word in NAMES) + ["inbox"] * (word == "sent")
        command = dice.choice(commands + [f"answer {word}"] * (len(messages) > 2))
        messages.append({"role": "assistant", "content": command})
        screen, _, done, _ = phone.step(command)
        if done:
            return messages
        messages.append({"role": "user", "content": screen})
        word = screen.split()[-1]


if __name__ == "__main__":
    rows = (json.dumps({"messages": wander(seed)}) + "\n" for seed in SEEDS)
    Path(__file__).with_name("calls.jsonl").write_text("".join(rows))
