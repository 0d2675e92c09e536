"""Writes train.jsonl and test.jsonl: every question with operands 1 to 12, of which 64 are held out."""

import json
import operator
import random
from pathlib import Path

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}

if __name__ == "__main__":
    rows = [
        {"prompt": f"What is {left} {sign} {right}?", "answer": str(operation(left, right))}
        for sign, operation in OPERATIONS.items()
        for left in range(1, 13)
        for right in range(1, 13)
    ]
    random.Random(0).shuffle(rows)
    for name, part in {"test": rows[:64], "train": rows[64:]}.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
