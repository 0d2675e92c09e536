import gc

import pytest

from rlhf.recipe.monitoring import GuardSettings
from rlhf.tracking.files import RunLog
from rlhf.tracking.health import gap_limit
from tests import tiny
from tests.gpu_sim.device import simulated_gpu
from tests.helpers import train

SHORT = (
    "rollout={prompts_per_step: 2, max_new_tokens: 4}",
    "train={steps: 2, checkpoint_every: 0}",
    "eval=null",
)


def pytest_collection_finish():
    gc.freeze()  # each test collects its predecessor's tensors, and need not search the libraries for them


@pytest.fixture
def gpu(monkeypatch):
    """The simulated card, with its counters at zero. See `card.Card`."""
    # When it finds a card, transformers may go to the hub for kernels.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with simulated_gpu() as card:
        yield card


@pytest.fixture(scope="session")
def one_layer(tmp_path_factory):
    """Each layer costs as much time in the interpreter as the first."""
    return tiny.save_model("llama", tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


@pytest.fixture
def run(recipe, one_layer, gpu, capsys, monkeypatch):
    """Trains `recipe` for two short steps, and gives each one's metrics, and its `waits` and `kernels`.

    It fails if a fast path fell back, if sampler and learner disagree, or if nothing had a gradient.
    """
    counts, write = {}, RunLog.write_metrics

    def count_and_write(log, step, metrics):
        counts[step] = {"waits": gpu.waits, "kernels": gpu.kernels, "replays": gpu.replays}
        gpu.reset()
        write(log, step, metrics)

    def run(*overrides):
        lines = train(recipe, f"model.path={one_layer}", *SHORT, *overrides)
        printed = "".join(capsys.readouterr())
        assert not [line for line in printed.splitlines() if "running without" in line]
        assert " on cuda in " in printed
        steps = [line | counts[line["step"]] for line in lines if line["step"]]
        most = gap_limit(GuardSettings(), is_exact=" in bfloat16" not in printed)
        assert max(line.get("policy/logprob_gap", 0) for line in steps) < most
        assert any(value > 0 for line in steps for key, value in line.items() if key.endswith("/grad_norm"))
        return steps

    monkeypatch.setattr(RunLog, "write_metrics", count_and_write)
    return run
