"""What imports torch is imported where it is used, since the process that deals out the tests needs none."""

import compileall
import functools
import json
import os
import socket
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import rlhf
from tests.forks import fork_client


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


def pytest_configure():
    """Where PYTHONDONTWRITEBYTECODE is set, every process would compile the package again."""
    compileall.compile_dir(Path(rlhf.__file__).parent, quiet=2)


@pytest.fixture(scope="session", autouse=True)
def fork_server(quiet_environment):
    """Spares each `python -m rlhf` and each Ray worker the import of torch and transformers."""
    if sys.platform != "linux":
        yield
        return
    forks = Path(fork_client.__file__).parent
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,  # a test's hosts each have a /tmp of their own
        socket.create_server(f"{folder}/socket", family=socket.AF_UNIX) as listener,
        subprocess.Popen(
            [sys.executable, "-u", forks / "fork_server.py", str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            process_group=0,  # a terminal's Ctrl-C reaches the forks through their clients
        ),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv(fork_client.ADDRESS, listener.getsockname())
        patch.setenv("PYTHONPATH", str(forks), prepend=os.pathsep)
        listener.close()
        yield


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    monkeypatch.setattr("rlhf.masking._known", [])


@pytest.fixture
def new_interpreters(monkeypatch):
    """Nothing that this test starts is served by the fork server."""
    monkeypatch.delenv(fork_client.ADDRESS, raising=False)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny random model, saved on first use."""
    from tests import tiny, tiny_vision

    @functools.cache
    def folder(architecture="llama"):
        module = tiny_vision if architecture in tiny_vision.MODELS else tiny
        return module.save_model(architecture, tmp_path_factory.mktemp(architecture))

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


@pytest.fixture
def settings(recipe, monkeypatch):
    """The same recipe as a dictionary, with its folder as the current one."""
    monkeypatch.chdir(recipe.parent)
    return json.loads(recipe.read_text())


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A file that prefers digits to letters, as the reward of `recipe` does."""
    from tests.helpers import write_lines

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
