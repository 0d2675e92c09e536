"""Writes tasks that each have one wrong function, one visible test of it, and more that are hidden."""

import json
import random
from pathlib import Path

PROMPT = (
    "The function `{name}` in lib.py is wrong, so a test in test_lib.py fails. Mend lib.py, and leave the "
    "tests as they are. You can run them with `python test_lib.py`."
)
# Each function's right body, and the bugs that can be put into it.
FUNCTIONS = {
    "total": ("sum(values)", ["sum(values[1:])", "sum(values[:-1])", "len(values)"]),
    "spread": ("max(values) - min(values)", ["max(values) + min(values)", "min(values) - max(values)"]),
    "last": ("values[-1]", ["values[0]", "values[-2]", "values[1]"]),
    "largest": ("max(values)", ["min(values)", "sorted(values)[-2]"]),
    "doubled": ("[2 * each for each in values]", ["[2 + each for each in values]", "2 * values"]),
    "backwards": ("values[::-1]", ["values[:-1]", "values[::2]"]),
    "mean": ("sum(values) / len(values)", ["sum(values) / 2", "sum(values) / (len(values) + 1)"]),
    "descending": ("sorted(values, reverse=True)", ["sorted(values)", "values[::2]"]),
}
HELD_OUT = ("mean", "descending")


def tests_of(name: str, cases: list[list[int]]) -> str:
    right = FUNCTIONS[name][0]
    checks = "".join(f"assert {name}({each}) == {eval(right, {'values': each})}\n" for each in cases)
    return f"from lib import {name}\n\n{checks}"


def make_task(name: str, draw: random.Random) -> dict[str, object]:
    right, bugs = FUNCTIONS[name]
    bug, cases = draw.choice(bugs), list[list[int]]()
    while len(cases) < 6:
        values = draw.sample(range(3, 50), draw.randint(4, 6))
        if eval(bug, {"values": values}) != eval(right, {"values": values}):
            cases.append(values)
    return {
        "prompt": PROMPT.format(name=name),
        "files": {
            "lib.py": f"def {name}(values):\n    return {bug}\n",
            "test_lib.py": tests_of(name, cases[:1]),
        },
        "test_files": {"test_lib.py": tests_of(name, cases)},
    }


def main() -> None:
    folder, draw = Path(__file__).with_name("data"), random.Random(0)
    folder.mkdir(exist_ok=True)
    for file, names, count in (
        ("train", [e for e in FUNCTIONS if e not in HELD_OUT], 512),
        ("test", HELD_OUT, 32),
    ):
        rows = (make_task(draw.choice(names), draw) for _ in range(count))
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
