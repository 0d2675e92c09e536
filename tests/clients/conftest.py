import os
from pathlib import Path

import pytest

from tests.chat.real import save_model
from tests.helpers import train

# Every Python program that these tests start gets this, so a client that looks elsewhere fails its test.
GUARD = """
import sys

def only_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", "localhost", "::1", None, "/", 0, "\\0"):
            open(LOG, "a").write(f"{host}\\n")
            raise OSError(f"{host} is not loopback")

sys.addaudithook(only_loopback)
"""
os.environ.update(
    GRADIO_ANALYTICS_ENABLED="False", LANGSMITH_TRACING="false", HF_HUB_OFFLINE="1", DO_NOT_TRACK="1"
)


@pytest.fixture(autouse=True)
def only_loopback(tmp_path, monkeypatch):
    (folder := tmp_path / "guard").mkdir()
    (folder / "sitecustomize.py").write_text(f"LOG = {str(folder / 'log')!r}{GUARD}")
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(folder), str(tmp_path), str(Path(__file__).parents[2])])
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    yield
    assert not (folder / "log").exists(), (folder / "log").read_text()


@pytest.fixture
def one_step(recipe, tmp_path):
    """Trains a tiny model with Qwen's template. It solves nothing, so its reward is by chance."""
    (tmp_path / "reward.py").write_text("def score(episode): return int(episode.action_ids.sum())")
    small = "rollout={prompts_per_step: 1, samples_per_prompt: 2, max_new_tokens: 8}"

    def run(*settings):
        model = f"model.path={save_model(tmp_path / 'model')}"
        (line,) = train(recipe, model, small, "train.steps=1", "eval=null", *settings)
        assert (
            line["policy/grad_norm"] > 0 and line["policy/logprob_gap"] < 1e-4 and not line["rollout/failed"]
        )
        return line

    return run
