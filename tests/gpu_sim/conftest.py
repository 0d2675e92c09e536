import pytest

from rlhf.recipe.safety import GuardSettings
from rlhf.tracking.health import gap_limit
from tests.gpu_sim.device import simulated_gpu
from tests.helpers import train


@pytest.fixture
def gpu(monkeypatch):
    """The simulated card, with its counters at zero. See `card.Card`."""
    # When it finds a card, transformers may go to the hub for kernels.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with simulated_gpu() as card:
        yield card


@pytest.fixture
def run(recipe, gpu, capsys):
    """Trains `recipe` for two short steps on the card, and gives their metrics.

    It fails if a fast path fell back, or if sampler and learner disagree.
    """

    def run(*overrides):
        short = "rollout={prompts_per_step: 2, max_new_tokens: 4}", "train={steps: 2, checkpoint_every: 0}"
        lines = train(recipe, *short, "eval=null", *overrides)
        printed = "".join(capsys.readouterr())
        assert "running without" not in printed
        assert " on cuda in " in printed
        steps = [line for line in lines if line["step"]]
        most = gap_limit(GuardSettings(), " in bfloat16" not in printed)
        assert all(line.get("policy/logprob_gap", 0) < most for line in steps)
        assert any(value > 0 for line in steps for key, value in line.items() if key.endswith("/grad_norm"))
        return steps

    return run
