"""The product at the real shape of Qwen2.5-0.5B, on tensors without memory, with Inductor's own kernels."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import rlhf
from benchmarks.defaults import default_recipe, make_engine, make_learner, policy_minibatch
from benchmarks.gpu_check.models import QWEN_0_5B, save_description
from benchmarks.roofline import prices
from benchmarks.roofline.cuda import estimated_gpu
from benchmarks.roofline.layers import repeating_one_layer
from benchmarks.roofline.product import estimating
from benchmarks.workload import Workload
from rlhf.generation.interface import Request, Sampling
from rlhf.models.compiled import compile_whole

SAMPLINGS = {"plain": {}, "top_p": {"top_p": 0.9}, "greedy": {"temperature": 0}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_description(tmp_path_factory.mktemp("qwen"), QWEN_0_5B)


def sample(engine, rows, tokens, seed, **sampling):
    async def all_rows():
        prompts = np.random.default_rng(seed).integers(1, 1000, (rows, 20), dtype=np.int32)
        requests = [Request(each, Sampling(tokens, **sampling), seed) for each in prompts]
        await asyncio.gather(*map(engine.generate, requests))

    asyncio.run(all_rows())


@pytest.fixture(scope="module")
def found(model):
    """Everything that the tests ask about, from one learner and one engine, since compiling is slow."""
    recipe, found = default_recipe(model), {}
    with estimated_gpu() as device:
        with repeating_one_layer(device):
            learner = make_learner(recipe)
            engine = make_engine(recipe, learner, Workload())

        def work(samples, prompts):
            with repeating_one_layer(device):
                for rows in samples:
                    sample(engine, rows, 2, seed=rows)
                for count in prompts:
                    learner.update(
                        "policy", policy_minibatch(recipe, Workload(count, 2, (9, 300), 30, 60)), 0.1
                    )
            return {name: len(each.variants) for name, each in device.lowerings.items()}

        # Each number of splits is a kernel of its own, and these sizes meet them all.
        found["variants"] = work((8, 64, 100), (2, 3))
        found["later variants"] = work((5, 16, 30, 60, 250), (4, 7))
        found["lowerings"] = device.lowerings
        for seed, (name, sampling) in zip(range(1000, 2000, 3), SAMPLINGS.items(), strict=False):
            sample(engine, 128, 2, seed, **sampling)
            with repeating_one_layer(device), estimating(device) as short:
                sample(engine, 128, 16, seed + 1, **sampling)
            with repeating_one_layer(device), estimating(device) as long:
                sample(engine, 128, 48, seed + 2, **sampling)
            found[name] = short.timeline, long.timeline

        minibatch = policy_minibatch(recipe, Workload(2, 2, (9, 300), 30, 60))
        for name, layers in (("every layer", nullcontext()), ("one layer", repeating_one_layer(device))):
            with layers, estimating(device) as found[name]:
                learner.update("policy", minibatch, 0.1)
    return found


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_decode_step_with_an_adapter_has_at_most_500_kernels(found, sampling):
    short, long = found[sampling]
    steps = long.replays - short.replays
    assert steps == 32 and long.captures == 0
    assert long.bill.counts["matmuls of adapters", "addmm_"] >= 24 * long.replays
    assert 24 * 10 < (long.bill.counts.total() - short.bill.counts.total()) / steps <= 500


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_neither_a_prefill_nor_a_decode_step_gathers_keys_and_values(found, sampling):
    _, timeline = found[sampling]
    passes = timeline.replays + 1
    assert timeline.bill.counts["attention", "attend_to_cache"] == 24 * passes
    # A copy of keys or values would be made in each of the 24 layers. What is left runs once in a pass.
    copies = ("gather", "index", "index_select", "take", "embedding", "clone", "copy_", "cat", "stack")
    assert sum(count for (_, name), count in timeline.bill.counts.items() if name in copies) < 24 * passes


def test_every_compiled_function_compiles_whole_and_once_for_any_number_of_rows(found):
    sources = "".join(file.read_text() for file in Path(rlhf.__file__).parent.rglob("*.py"))
    assert found["variants"].keys() == set(re.findall(r"@compiled_on_gpu\ndef (\w+)", sources))
    assert found["later variants"] == found["variants"]


@pytest.mark.parametrize("capability", [80, 90])
def test_inductors_kernels_compile_without_spills(found, capability):
    for name, lowering in found["lowerings"].items():
        for kernel in lowering.variants[-1]:
            assert kernel.spilled_bytes(capability) == 0, name


def test_a_function_may_be_compiled_often_in_any_thread(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    doubled = compile_whole(lambda rows: 2 * rows, dynamic=False)
    with ThreadPoolExecutor(1) as thread:
        assert [int(each.sum()) for each in thread.map(doubled, map(torch.ones, range(12)))] == [
            *range(0, 24, 2)
        ]


def test_one_repeated_layer_costs_what_every_layer_does(found):
    every, one = found["every layer"], found["one layer"]
    assert one.timeline.bill.counts == every.timeline.bill.counts
    assert one.timeline.seconds == pytest.approx(every.timeline.seconds, rel=0.01)
    assert one.peak_bytes == pytest.approx(every.peak_bytes, rel=0.05)


def test_a_matmul_is_priced_by_its_flops_and_alignment_and_a_read_waits_for_it():
    with estimated_gpu() as device:
        left = torch.empty(4096, 4096, dtype=torch.bfloat16, device="cuda")
        with estimating(device) as aligned:
            float((left @ left.T)[0, 0])
        with estimating(device) as odd:
            left @ left[:4095].T
    seconds = 2 * 4096**3 / prices.MATMUL_FLOPS
    assert aligned.timeline.waits == 1
    assert aligned.timeline.seconds == pytest.approx(prices.LAUNCH_SECONDS + seconds + prices.WAIT_SECONDS)
    assert odd.timeline.seconds > 3.5 * seconds
