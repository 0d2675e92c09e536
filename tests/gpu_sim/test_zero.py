"""DeepSpeed's code for CUDA on the simulated device, with one rank, and with gloo in the place of NCCL."""

import pytest
from torch import distributed


@pytest.fixture
def one_rank(monkeypatch):
    """Comes before the card, since DeepSpeed's import would look for CUDA's compiler."""
    settings = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "RANK": "0", "WORLD_SIZE": "1"}
    for name, value in (settings | {"LOCAL_RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    from deepspeed.accelerator import real_accelerator
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    monkeypatch.setattr(real_accelerator, "ds_accelerator", CUDA_Accelerator())
    if (
        not distributed.is_initialized()
    ):  # DeepSpeed keeps its groups, so this one lasts as long as the process
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)


@pytest.mark.parametrize(
    ("learner", "settings"),
    [
        ("{zero_stage: 1}", ["model.lora=null"]),
        ("{zero_stage: 2}", []),
        ("{zero_stage: 2, offload_optimizer: true}", ["model.lora=null"]),
        ("{zero_stage: 3}", []),
    ],
)
def test_grpo(one_rank, run, learner, settings):
    assert "policy/logprob_gap" in run(f"cluster.learner={learner}", *settings)[-1]
