"""The native engine on the simulated device: the CPU's replies, within budgets of waits and recordings."""

import asyncio
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from rlhf.errors import RunError
from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native import kernel_attention
from rlhf.generation.native.burst_batch import BurstBatch
from rlhf.generation.native.cache_size import AutomaticCache
from rlhf.generation.native.engine import NativeEngine
from tests import tiny
from tests.gpu_sim.device import simulated_gpu
from tests.helpers import (
    assert_same_replies,
    buckets_of,
    episode_of,
    generate,
    load,
    logprobs_of,
    make_engine,
    make_learner,
    mixed_requests,
    perturb,
    tokens,
    transfer,
)

SETTINGS = [{}, {"temperature": 0.7}, {"temperature": 0}, {"top_p": 0.8}, {"top_k": 3, "temperature": 1.3}]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter's time goes by the number of programs."""
    monkeypatch.setattr(kernel_attention, "_ENOUGH_PROGRAMS", 1)


def varied_requests(count=6):
    """Shared prefixes, every kind of sampling, and replies that end by a token, a string or their length."""
    requests = mixed_requests()[:count]
    stops = [{"stop_ids": frozenset(range(4, 10))}, {"stop_strings": ("e", "t")}, {}]
    return [
        replace(each, sampling=Sampling(2 + 2 * n, **SETTINGS[n % 5], **stops[n % 3]))
        for n, each in enumerate(requests)
    ]


def replies_on_cpu(folder, requests):
    engine = make_engine(folder, fast_paths=False)
    transfer(make_learner(folder), engine, 1)
    return generate(engine, requests)


def engine_on_gpu(folder, weights, **limits):
    engine = make_engine(folder, dtype="float32", **limits)
    asyncio.run(load(engine, weights))
    return engine


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gemma2", "gpt_oss"])
def test_bursts_give_the_replies_of_the_plain_path(model_folder, monkeypatch, capsys, architecture):
    folder, requests = model_folder(architecture), varied_requests()
    expected, weights = replies_on_cpu(folder, requests), buckets_of(make_learner(folder), 1)
    assert {reply.finish for reply in expected} == {"stop", "length"}
    monkeypatch.setattr(BurstBatch, "lookahead", 4)
    with simulated_gpu() as gpu:
        engine = engine_on_gpu(folder, weights)
        gpu.reset()
        assert_same_replies(generate(engine, requests), expected)
        assert gpu.replays >= max(len(reply.token_ids) for reply in expected)
    assert "running without" not in capsys.readouterr().err


def test_a_tight_cache_and_short_passes_change_no_reply(model_folder, monkeypatch):
    folder, requests = model_folder("mistral"), varied_requests()
    expected, weights = replies_on_cpu(folder, requests), buckets_of(make_learner(folder), 1)
    monkeypatch.setattr(BurstBatch, "lookahead", 3)
    monkeypatch.setattr(BurstBatch, "pass_tokens", 11)
    with simulated_gpu():
        engine = engine_on_gpu(folder, weights, cache_tokens=44)
        assert_same_replies(generate(engine, requests), expected)
        assert engine._batch.cache.available == 44


@pytest.mark.parametrize("settings", [{"temperature": 0.8}, {"top_p": 0.9}, {"temperature": 0}], ids=str)
def test_128_samples_make_the_host_wait_once_for_8_tokens_at_most(gpu, thin_model, settings):
    engine, random = make_engine(thin_model, cache_tokens=8192, max_running=256), np.random.default_rng(0)
    prompts = [tokens(random, 2 + n % 5) for n in range(16)]

    def sample(longest):
        lengths = [longest, *random.integers(1, longest + 1, size=127).tolist()]
        requests = [Request(prompts[n // 8], Sampling(lengths[n], **settings), n) for n in range(128)]
        assert [len(reply.token_ids) for reply in generate(engine, requests)] == lengths

    sample(1)  # records the graph, which waits once in a run
    asyncio.run(engine.clear_cache())
    gpu.reset()
    sample(8)
    assert gpu.waits.total() == 1 and gpu.replays == 8, gpu.summary()


def test_long_replies_and_late_arrivals_stay_within_the_budget_of_waits(gpu, thin_model):
    engine, random = make_engine(thin_model, max_running=4), np.random.default_rng(0)
    requests = [Request(tokens(random, 3), Sampling(n), n) for n in (40, 9, 17, 3, 20, 12)]
    generate(engine, requests[3:4])
    gpu.reset()
    generate(engine, requests)
    assert 40 <= gpu.replays <= 48 and gpu.waits.total() <= 40 / 8, gpu.summary()


@pytest.fixture(scope="module")
def thin_model(tmp_path_factory):
    """One layer and one KV head."""
    return tiny.save_model(
        "qwen2", tmp_path_factory.mktemp("thin"), num_hidden_layers=1, num_key_value_heads=1
    )


@pytest.mark.parametrize(("lora", "one_copy"), [(True, False), (True, True), (False, False), (False, True)])
def test_graphs_outlive_new_weights_and_sleep_and_see_those_weights(gpu, thin_model, lora, one_copy):
    learner = make_learner(thin_model, lora, dtype="float32")
    engine = (
        NativeEngine(learner.roles["policy"], 4096, 8, owns_weights=False)
        if one_copy
        else make_engine(thin_model, lora, "float32")
    )
    request, seen, taken = Request(np.arange(5, dtype=np.int32), Sampling(3), 0), [], []
    for version in (1, 2, 3):
        perturb(learner, version, 0.05)
        transfer(learner, engine, version)
        gpu.reset()
        (reply,) = generate(engine, [request])
        assert gpu.captures == (version == 1) and gpu.replays == 3
        seen.append(tuple(reply.logprobs))
        (expected,) = logprobs_of(learner, [episode_of(request.context, reply)])
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)
        cache, before = (
            sum(each.nbytes for each in engine._batch._store.tensors.values()),
            gpu.allocated_bytes,
        )
        asyncio.run(engine.sleep())
        assert 0 < cache <= before - gpu.allocated_bytes
        taken += [torch.empty(4097, 1, 8, device="cuda") for _ in range(2)]  # so that the cache has to move
    assert len(set(seen)) == 3


def test_a_step_casts_no_adapter_and_joining_weights_holds_none_twice(gpu, model_folder):
    plain = make_engine(model_folder("qwen2"), fast_paths=False)
    engine = make_engine(model_folder("qwen2"))
    attention = engine._backbone.model.model.layers[0].self_attn
    assert (
        len({each.weight.untyped_storage().data_ptr() for each in (attention.q_proj, attention.v_proj)}) == 1
    )
    for ours, theirs in zip(*(e._backbone.model.parameters() for e in (engine, plain)), strict=True):
        assert torch.equal(ours, theirs)
    request = Request(np.arange(5, dtype=np.int32), Sampling(2), 0)
    (before,) = generate(engine, [request])
    for weight in engine._policy.body.values():
        weight.detach().fill_(torch.nan)
    assert_same_replies(generate(engine, [request]), [before])


def test_a_later_turn_finds_the_tokens_of_a_burst_in_the_cache(gpu, thin_model):
    engine, context = make_engine(thin_model), np.arange(5, dtype=np.int32)
    twins = generate(engine, [Request(context, Sampling(4, temperature=0), seed) for seed in range(2)])
    assert engine._batch.cache.computed.sum() == 9  # the twins' tokens have one slot each
    gpu.reset()
    generate(engine, [Request(np.concatenate([context, twins[0].token_ids]), Sampling(1), 0)])
    assert gpu.kernel_names["attend_to_cache"] == gpu.replays == 1


def test_logits_that_are_not_finite_are_an_error_and_no_illegal_access(gpu, thin_model):
    engine, learner = make_engine(thin_model), make_learner(thin_model)
    requests = [Request(np.arange(3, dtype=np.int32), Sampling(2, **each), 0) for each in SETTINGS]
    sound = buckets_of(learner, 2)
    next(iter(learner.roles["policy"].trainable.values())).data.fill_(torch.nan)
    transfer(learner, engine, 1)
    with pytest.raises(RunError, match="not finite"):
        generate(engine, requests)
    asyncio.run(load(engine, sound))
    assert len(generate(engine, requests)) == len(requests)


def test_the_cache_follows_the_free_memory_but_is_no_larger_than_it_can_be_filled(gpu, thin_model):
    def capacity(free_bytes, **sharing):
        engine = make_engine(thin_model, cache_tokens=AutomaticCache(500, **sharing), max_running=8)
        gc.collect()
        gpu.total_bytes = gpu.allocated_bytes + free_bytes
        engine._size_cache()
        gpu.total_bytes = 2**31
        return engine._batch.cache.capacity

    token_bytes = 2 * (8 + 8 + 32)  # a key, a value and a final state in bf16
    assert capacity(2**30) == 2 * 8 * 500
    assert capacity(5000 * token_bytes) == pytest.approx(4000, rel=0.02)
    assert capacity(5000 * token_bytes, overlaps=True) == pytest.approx(2000, rel=0.02)


def broken(*_, **__):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize("fault", ["kernel", "stale graph", "wait"])
def test_a_fast_path_that_fails_is_left_out_with_a_message(thin_model, monkeypatch, capsys, fault):
    requests = varied_requests(3)
    expected, weights = replies_on_cpu(thin_model, requests), buckets_of(make_learner(thin_model), 1)
    with simulated_gpu() as gpu, monkeypatch.context() as patches:
        if fault == "kernel":
            patches.setattr(kernel_attention, "launch_settings", broken)
        elif fault == "stale graph":
            patches.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
        else:  # as a model does that reads its experts' counts
            patches.setattr(kernel_attention, "_as_rows", lambda x: x.flatten(1) * (1 + 0 * x.sum().item()))
        assert_same_replies(generate(engine_on_gpu(thin_model, weights), requests), expected)
        assert gpu.captures == (fault == "stale graph")
    lost = "the attention kernel" if fault == "kernel" else "CUDA graphs"
    assert f"running without {lost}" in capsys.readouterr().err
