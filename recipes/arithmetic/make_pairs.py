"""Writes pairs.jsonl from a run's episodes: a right and a wrong reply to the same question in each row."""

import argparse
import json
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run's folder, such as runs/quickstart")
    replies: dict[str, tuple[list[str], list[str]]] = {}
    for file in sorted(parser.parse_args().run.glob("episodes/*.jsonl")):
        for episode in map(json.loads, file.read_text().splitlines()):
            question, reply = (message["content"] for message in episode["messages"])
            replies.setdefault(question, ([], []))[episode["reward"] == 1].append(reply)
    rows = [
        {"prompt": question, "chosen": right[index % len(right)], "rejected": reply}
        for question, (wrong, right) in replies.items()
        for index, reply in enumerate(wrong if right else [])
    ]
    Path(__file__).with_name("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
