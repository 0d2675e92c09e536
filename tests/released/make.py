"""Records a release: its public surface, and a small project with the runs that it wrote.

    PYTHONPATH=RELEASED_CHECKOUT python -P tests/released/make.py /project tests/released/NAME

The runs hold the path that they were made at, so give one that says nothing about the machine.
"""

import contextlib
import importlib.util
import io
import json
import shutil
import sys
from pathlib import Path

import rlhf
from rlhf.cli import main
from tests.helpers import without_times

RUNS = {
    "grpo": {"algorithm": "grpo"},
    "ppo": {"algorithm": {"name": "ppo", "kl_target": 0.1}},
    "replay": {"algorithm": {"name": "arpo", "select_tasks": 8}},
    "method": {"algorithm": {"name": "recap", "text_mix": "texts.jsonl", "reweight": {"window": 2}}},
    "experience": {
        "algorithm": "grpo",
        "experience": {"name": "memento", "embedder": "embedder", "max_tokens": 64},
    },
    "instructions": {
        "algorithm": {"name": "inspo", "inspo": {"instructions": ["a", "b"]}, "reference_decay": 0.5},
    },
    "offline": {
        "algorithm": "sft",
        "model": {"path": "model", "lora": None},
        "rollout": {"max_new_tokens": 8},
    },
}
COMMON = {
    "model": {"path": "model", "lora": {"rank": 2, "alpha": 4}},
    "data": "train.jsonl",
    "eval": {"every": 0, "sets": {"test": {"path": "test.jsonl", "samples_per_prompt": 4}}},
    "rewards": [{"function": "reward.py:score"}],
    "rollout": {"prompts_per_step": 3, "samples_per_prompt": 4, "max_new_tokens": 8},
    "train": {"steps": 3, "learning_rate": 0.01},
    "tracking": {"wandb": "disabled", "episodes_per_step": 1},
}
REWARD = "def score(response):\n    return float(response[:1].isdigit())\n"


def beside(path):
    """Imports a file of these tests, which the released checkout may lack."""
    spec = importlib.util.spec_from_file_location("beside", Path(__file__).parent / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def write_project(project):
    tiny = beside("../tiny.py")
    tiny.save_model("llama", project / "model", hidden_size=16, intermediate_size=16)
    tiny.save_classifier(project / "embedder", "bert")
    rows = [{"prompt": f"what is {n} + {n % 3}?", "answer": str(n + n % 3)} for n in range(10)]
    texts = [{"text": "the cat sat " * n} for n in range(1, 5)]
    for name, lines in {"train": rows[:7], "test": rows[7:], "texts": texts}.items():
        (project / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (project / "reward.py").write_text(REWARD)
    for name, settings in RUNS.items():
        (project / f"{name}.yaml").write_text(json.dumps(COMMON | settings | {"output_dir": name}) + "\n")


def record(project, destination):
    project.mkdir()
    write_project(project)
    for name in RUNS:
        rlhf.train(project / f"{name}.yaml", local=True)
    shutil.copytree(project, destination / "project", ignore=shutil.ignore_patterns(".lock"))
    expected = {}
    for name in RUNS:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main(["eval", str(project / name), "--local", "--json"]) == 0
        rlhf.train(project / f"{name}.yaml", ["train.steps=5"], local=True)
        expected[name] = {
            "reward": json.loads(printed.getvalue())["test"]["reward"],
            "resumed": without_times(project / name)[-1],
        }
    (destination / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (destination / "surface.txt").write_text("\n".join(beside("surface.py").surface()) + "\n")
    shutil.rmtree(project)


if __name__ == "__main__":
    record(*map(Path, sys.argv[1:]))
