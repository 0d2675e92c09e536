import asyncio
import dataclasses

import numpy as np
import pytest
import torch

from rlhf.errors import InputError, RunError
from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native import cached_attention, scheduler
from rlhf.generation.native.cache_size import running_within
from rlhf.generation.native.sampling import pick_tokens
from rlhf.models.backbone import Backbone
from rlhf.models.role import Role
from rlhf.models.sizes import Sizes
from tests import tiny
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
    model_settings,
    perturb,
    stock_logprobs,
    stock_model,
    transfer,
)

every_batch = pytest.mark.parametrize("architecture", ["gemma2", "qwen3_5", "mamba"])


def count_tokens(engine):
    """A list that grows by the size of each forward pass."""
    passes = []
    embedding = engine._backbone.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, output: passes.append(inputs[0].numel()))
    return passes


@every_batch
@pytest.mark.parametrize("limits", [{}, {"max_running": 2}, {"cache_tokens": 56}], ids=str)
def test_a_sample_is_the_same_alone_and_in_any_batch(model_folder, architecture, limits):
    roomy, requests = make_engine(model_folder(architecture)), mixed_requests()
    alone = [generate(roomy, [request])[0] for request in requests]
    assert_same_replies(generate(make_engine(model_folder(architecture), **limits), requests), alone)


def test_long_prompts_take_several_passes_and_blocks(model_folder, monkeypatch):
    expected = generate(make_engine(model_folder("gemma2")), mixed_requests())
    monkeypatch.setattr(scheduler.Scheduler, "pass_tokens", 11)
    monkeypatch.setattr(cached_attention, "BLOCK_QUERIES", 4)
    engine = make_engine(model_folder("gemma2"))
    passes = count_tokens(engine)
    assert_same_replies(generate(engine, mixed_requests()), expected)
    assert max(passes) == 11


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("architecture", "running"), [("mistral", 64), ("qwen3_5", 3), ("lfm2", 64)])
def test_a_tight_cache_under_random_arrivals_and_cancellations(model_folder, architecture, running, seed):
    random, folder = np.random.default_rng(seed), model_folder(architecture)
    engine, stock = make_engine(folder, cache_tokens=30, max_running=running), stock_model(folder)

    async def one(index):
        for _ in range(random.integers(30)):
            await asyncio.sleep(0)
        context = random.integers(4, 6, size=random.integers(1, 15), dtype=np.int32)
        task = asyncio.create_task(
            engine.generate(Request(context, Sampling(int(random.integers(1, 16))), index))
        )
        if index % 4:
            return episode_of(context, await task)
        for _ in range(random.integers(10)):
            await asyncio.sleep(0)
        task.cancel()
        return None

    async def run():
        return await asyncio.wait_for(asyncio.gather(*map(one, range(24))), 60)

    for episode in filter(None, asyncio.run(run())):
        np.testing.assert_allclose(
            episode.sampler_logprobs, stock_logprobs(stock, episode).detach(), atol=2e-4
        )
    assert engine._batch.cache.available == 30
    assert {len(tensor) for tensor in engine._batch._store.tensors.values()} == {30}


def test_no_token_is_computed_twice(model_folder):
    engine, requests = make_engine(model_folder()), mixed_requests()
    passes = count_tokens(engine)
    first = [
        np.concatenate([q.context, r.token_ids])
        for q, r in zip(requests, generate(engine, requests), strict=True)
    ]
    requests = [Request(np.append(history, 9).astype(np.int32), Sampling(3), 0) for history in first]
    second = [[*q.context, *r.token_ids] for q, r in zip(requests, generate(engine, requests), strict=True)]
    assert sum(passes) == len({tuple(ids[:n]) for ids in second for n in range(1, len(ids))})


@pytest.mark.parametrize("architecture", ["qwen3_5", "nemotron_h"])
def test_a_hybrid_batches_prompts_and_keeps_its_state_from_turn_to_turn(model_folder, architecture):
    engine, prompts = make_engine(model_folder(architecture)), [np.arange(4, 24), np.arange(30, 40)]
    requests = [Request(prompts[seed % 2].astype(np.int32), Sampling(5), seed) for seed in range(6)]
    passes = count_tokens(engine)
    replies = generate(engine, requests)
    assert passes[0] == 30 and len(passes) == 5 and max(passes[1:]) == 6
    passes.clear()
    turns = [np.concatenate([q.context, r.token_ids, [9, 9]]) for q, r in zip(requests, replies, strict=True)]
    generate(engine, [Request(each.astype(np.int32), Sampling(1), 0) for each in turns])
    assert passes == [6 * 3]


def test_recurrent_states_take_no_more_of_a_gpu_than_their_share(model_folder):
    engine, sizes = make_engine(folder := model_folder("qwen3_5")), Sizes.of(model_settings(folder))
    assert engine._batch.sample_bytes == pytest.approx(2 * 4 * sizes.state, rel=0.15)
    assert [running_within(free, 300e6, 256) for free in (0, 60e9, 1e12)] == [1, 60, 256]


def test_plain_rows_compute_a_shared_prompt_once(model_folder):
    engine = make_engine(model_folder("mamba"))
    passes = count_tokens(engine)
    generate(engine, [Request(np.arange(20, dtype=np.int32), Sampling(2 + seed), seed) for seed in range(3)])
    assert passes == [20, 3, 2, 1]


@every_batch
def test_a_finished_sample_leaves_and_a_new_one_joins_at_once(model_folder, architecture):
    engine, context = make_engine(model_folder(architecture), max_running=2), np.array([5], np.int32)

    async def run():
        long = asyncio.create_task(engine.generate(Request(context, Sampling(40), 0)))
        for seed in (1, 2, 3):
            await engine.generate(Request(context, Sampling(3), seed))
        assert not long.done()
        assert len((await long).token_ids) == 40

    asyncio.run(run())


@every_batch
def test_weights_may_change_in_the_middle_of_a_reply(model_folder, architecture):
    engine, learner = make_engine(model_folder(architecture)), make_learner(model_folder(architecture))
    context = np.arange(9, dtype=np.int32)

    async def run():
        task = asyncio.create_task(engine.generate(Request(context, Sampling(12), 0)))
        for _ in range(5):
            await asyncio.sleep(0)
        await load(engine, buckets_of(learner, 1))
        return await task

    reply = asyncio.run(run())
    new = reply.versions == 1
    assert 0 < new.sum() < 12
    np.testing.assert_allclose(
        reply.logprobs[new], logprobs_of(learner, [episode_of(context, reply)])[0][new], atol=2e-4
    )


def test_stop_ids_and_strings(model_folder):
    engine, tokenizer = make_engine(model_folder()), tiny.make_tokenizer()
    assert engine._backbone.description.stop_ids == {tiny.EOS, tiny.END_OF_TURN}
    context = np.array(tokenizer.encode("hello"), np.int32)

    def sample(**stops):
        reply = generate(engine, [Request(context, Sampling(12, **stops), 3)])[0]
        return reply.token_ids.tolist(), reply.finish

    free, finish = sample()
    assert (len(free), finish) == (12, "length")
    assert sample(stop_ids=frozenset([999, free[4]])) == (free[: free.index(free[4]) + 1], "stop")
    assert sample(stop_strings=("never", tokenizer.decode(free[3:7]))) == (free[:7], "stop")
    assert sample(stop_strings=(tokenizer.decode(free[8:]),)) == (free, "stop")
    assert sample(stop_strings=("llo" + tokenizer.decode(free[:1]),)) == (
        free,
        "length",
    )  # not across the prompt


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3, 0]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9, 0]) / 30),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7, 0]),
        ({"top_k": 99}, [0.1, 0.4, 0.2, 0.3, 0]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7, 0]),
    ],
    ids=str,
)
def test_sampling_distributions(values, expected):
    draws = np.linspace(0, 1 - 2**-53, 1000).tolist()
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3, 0]).log()[None]
    picked, logprobs = pick_tokens(logits, [Sampling(1, **values)], [0] * 1000, draws)
    np.testing.assert_allclose(np.bincount(picked, minlength=5) / 1000, expected, atol=2e-3)
    assert np.all(np.array(expected)[picked] > 0)
    np.testing.assert_allclose(
        logprobs, (logits[0] / (values.get("temperature") or 1)).log_softmax(0)[picked], atol=1e-6
    )


def test_samples_vary_and_stay_inside_the_tokenizer(model_folder):
    """The model's own config asks for top-k 1, and its output layer is padded."""
    requests = [Request(np.array([5], np.int32), Sampling(20, temperature=50.0), seed) for seed in range(32)]
    replies = generate(make_engine(model_folder("qwen3")), requests)
    assert len({reply.token_ids.tobytes() for reply in replies}) == 32
    assert max(reply.token_ids.max() for reply in replies) == tiny.VOCABULARY - 1


def test_failures_reach_the_caller_and_the_engine_lives_on(model_folder):
    engine, learner, requests = (
        make_engine(model_folder(), cache_tokens=64),
        make_learner(model_folder()),
        mixed_requests(),
    )
    with pytest.raises(InputError, match="cache_tokens"):
        generate(engine, [Request(requests[0].context, Sampling(64), 0)])
    sound = buckets_of(learner, 1)
    with pytest.raises(RunError, match="damaged"):
        asyncio.run(load(engine, [dataclasses.replace(sound[0], checksum=0)]))
    with pytest.raises(RunError, match="was lost"):
        asyncio.run(load(engine, sound[:1] + sound[2:]))
    with pytest.raises(RunError, match="different weights"):
        transfer(make_learner(model_folder(), lora=False), engine, 1)
    next(iter(learner.roles["policy"].trainable.values())).data.fill_(torch.nan)
    transfer(learner, engine, 2)
    with pytest.raises(RunError, match="not finite"):
        generate(engine, requests)
    asyncio.run(load(engine, sound))
    assert len(generate(engine, requests)) == len(requests)


def test_base_weights_survive_many_transfers_and_only_the_adapter_moves(model_folder):
    engine, learner = make_engine(model_folder()), make_learner(model_folder())
    frozen = {
        name: weight for name, weight in engine._backbone.model.named_parameters() if "lora_" not in name
    }
    before = {name: weight.clone() for name, weight in frozen.items()}
    for version in range(100):
        transfer(learner, engine, version)
    assert all(torch.equal(weight, before[name]) for name, weight in frozen.items())
    buckets = [bucket.tensors() for bucket in buckets_of(learner, 0, max_bytes=2000)]
    assert all(".lora_" in name for bucket in buckets for name in bucket)
    assert (
        len(buckets) > 1 and max(sum(each.nbytes for each in bucket.values()) for bucket in buckets) <= 2000
    )


@pytest.mark.parametrize("lora", [True, False])
def test_a_generator_beside_a_learner_shares_only_what_neither_trains(model_folder, lora):
    learner = make_learner(model_folder(), lora=lora)
    role = Role(Backbone((spec := learner.roles["policy"].spec).model), spec, seed=0)
    role.backbone.share_frozen_weights(learner.backbone)
    theirs = {weight.data_ptr() for weight in learner.backbone.model.parameters()}
    for weight in role.backbone.model.parameters():
        assert (weight.data_ptr() in theirs) != weight.requires_grad


def test_an_engine_that_has_slept_samples_as_before(model_folder):
    learner, engine = make_learner(model_folder()), make_engine(model_folder())
    perturb(learner, seed=1)
    transfer(learner, engine, version=1)
    before = generate(engine, mixed_requests())
    asyncio.run(engine.sleep())
    assert sum(each._weight is not None for each in engine._copies) == 1  # the frozen head's
    assert_same_replies(generate(engine, mixed_requests()), before)
