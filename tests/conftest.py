import functools
import json
import os
import string

import numpy as np
import pytest

import rlhf
from tests import tiny
from tests.helpers import write_lines


@pytest.fixture(scope="session", autouse=True)
def quiet_environment(tmp_path_factory):
    """No test reports to anyone, joins a Ray that is already there, or writes to the user's home."""
    scratch = tmp_path_factory.mktemp("home")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_CACHE_DIR=str(scratch / "cache"),
        WANDB_CONFIG_DIR=str(scratch / "config"),
        WANDB_DATA_DIR=str(scratch / "data"),
        CUDA_VISIBLE_DEVICES="",
    )
    os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny random model, saved on first use."""

    @functools.cache
    def folder(architecture="llama"):
        return tiny.save_model(architecture, tmp_path_factory.mktemp(architecture))

    return folder


@pytest.fixture
def recipe(tmp_path, model_folder):
    """A recipe on a tiny model, beside its data and reward. Its run goes to `tmp_path / "run"`."""
    rows = [{"prompt": f"what is {n} + {n % 3}?", "answer": str(n + n % 3), "level": n} for n in range(10)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:7]))
    (tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[7:]))
    (tmp_path / "reward.py").write_text(
        "def score(response):\n    return sum(map(str.isdigit, response)) / max(len(response), 1)\n"
    )
    settings = {
        "model": {"path": str(model_folder()), "lora": {"rank": 4, "alpha": 8}},
        "data": {"train": "train.jsonl"},
        "eval": {"every": 2, "sets": {"test": {"path": "test.jsonl", "samples_per_prompt": 2}}},
        "rewards": [{"function": "reward.py:score"}],
        "algorithm": {"name": "grpo"},
        "rollout": {"prompts_per_step": 3, "samples_per_prompt": 4, "max_new_tokens": 8},
        "train": {"steps": 4, "learning_rate": 0.01, "checkpoint_every": 2},
        "tracking": {"wandb": "disabled"},
        "output_dir": "run",
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(settings))
    return tmp_path / "recipe.yaml"


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A file that prefers digits to letters, as the reward of `recipe` does."""
    random = np.random.default_rng(0)

    def word(characters):
        return "".join(random.choice(list(characters), size=random.integers(2, 7)))

    rows = [
        {
            "prompt": f"what is {n % 10} + {n % 3}?",
            "chosen": word(string.digits),
            "rejected": word(string.ascii_lowercase),
        }
        for n in range(96)
    ]
    folder = tmp_path_factory.mktemp("pairs")
    write_lines(folder / "held-out.jsonl", *rows[:32])
    return write_lines(folder / "pairs.jsonl", *rows[32:])


@pytest.fixture(scope="session")
def offline(tmp_path_factory, model_folder, pairs):
    """Runs an offline stage on `pairs`, once for each set of arguments, and gives its `final/`."""

    @functools.cache
    def run(name, *overrides):
        file = tmp_path_factory.mktemp(name) / "recipe.yaml"
        settings = {
            "model": {"path": str(model_folder()), "lora": {"rank": 4, "alpha": 8}},
            "data": str(pairs),
            "eval": {"every": 0, "sets": {"test": str(pairs.with_name("held-out.jsonl"))}},
            "algorithm": name,
            "rollout": {"prompts_per_step": 16},
            "train": {"steps": 20, "learning_rate": 0.01},
            "tracking": {"wandb": "disabled"},
            "output_dir": "run",
        }
        file.write_text(json.dumps(settings))
        return rlhf.train(file, overrides, local=True)

    return run
