"""The direct weight sync on the simulated device. Gloo stands in for NCCL, and a table for CUDA IPC."""

import asyncio
import inspect

import pytest
import torch
from torch import distributed
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from rlhf.generation.generator import Generator
from rlhf.models.transfer import links
from rlhf.models.transfer.links import Link
from tests.helpers import make_engine, make_learner

SHARED = []
PARAMETERS = inspect.signature(rebuild_cuda_tensor).parameters
ELSEWHERE = 5  # the number by which the learner's process knows this card


class Nccl:
    """It refuses the host's tensors, as NCCL does."""

    def __init__(self, *arguments):
        self._gloo = distributed.ProcessGroupGloo(*arguments)

    @staticmethod
    def Options():
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return options

    def broadcast(self, tensors, options):
        assert all(each.is_cuda and each.is_contiguous() for each in tensors)
        return self._gloo.broadcast(tensors, options)


def reduce_tensor(tensor):
    assert tensor.is_cuda
    SHARED.append(tensor)
    known = {"storage_device": ELSEWHERE, "storage_handle": len(SHARED) - 1}
    return rebuild, tuple(map(known.get, PARAMETERS))


def rebuild(*arguments):
    given = dict(zip(PARAMETERS, arguments, strict=True))
    assert given["storage_device"] == 0
    return SHARED[given["storage_handle"]]


@pytest.mark.parametrize("route", ["broadcast", "ipc"])
@pytest.mark.parametrize("lora", [True, False])
def test_weights_arrive_without_passing_through_the_host(gpu, one_layer, monkeypatch, tmp_path, route, lora):
    monkeypatch.setattr(distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr(links, "reduce_tensor", reduce_tensor)
    learner, engine = make_learner(one_layer, lora), make_engine(one_layer, lora)
    buckets = learner.buckets("policy", 4096)

    async def sync():
        generator = Generator(engine)
        link = Link(probes=learner.offer_memory()) if route == "ipc" else learner.invite(1, 60, str(tmp_path))
        names = await generator.connect(link)
        gpu.reset()
        for index in range(len(buckets)):
            held = await generator.load_weights(
                learner.weights("policy", 3, buckets, index, "as_held", names)
            )
        return held

    assert asyncio.run(sync()) == 3 and len(buckets) > 1
    assert gpu.bytes_to_host <= 16 * len(buckets) and not gpu.bytes_to_device  # a checksum on each side
    torch.testing.assert_close(engine._policy.body, learner.roles["policy"].body, rtol=0, atol=0)
    learner.wake()
    SHARED.clear()


def test_an_adapter_for_vllm_travels_in_the_models_dtype(gpu, one_layer):
    learner = make_learner(one_layer)
    sent = learner.weights("policy", 1, learner.buckets("policy", 2**30), 0, "rounded").tensors()
    held = {name: each.detach().bfloat16().cpu() for name, each in learner.roles["policy"].body.items()}
    torch.testing.assert_close(sent, held, rtol=0, atol=0)
