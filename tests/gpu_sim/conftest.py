import pytest

from tests.gpu_sim.device import simulated_gpu


@pytest.fixture
def gpu(monkeypatch):
    """The simulated card, with its counters at zero. See `card.Card`."""
    # When it finds a card, transformers may go to the hub for kernels.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with simulated_gpu() as card:
        yield card
