"""One real vLLM replica beside the learner."""

import asyncio

import numpy as np
import pytest

from rlhf.generation.generator import load_generator
from rlhf.generation.interface import EngineSpec, Request, Sampling
from rlhf.learning.learner import Learner
from rlhf.models.role import RoleSpec
from rlhf.recipe.models import LoraSettings, ModelSettings
from rlhf.recipe.rollout import RolloutSettings
from rlhf.recipe.train import TrainSettings
from tests import tiny
from tests.helpers import buckets_of, episode_of, logprobs_of, perturb, reply_of, tokens

TEMPERATURE = 0.7
PROMPT = tokens(np.random.default_rng(0), 150)  # longer than a block of vLLM's prefix cache


def make_learner(folder):
    """With an adapter on the embeddings and the output layer too, which has moved away from zero."""
    layers = [
        "embed_tokens",
        "lm_head",
        *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")),
    ]
    model = ModelSettings(path=str(folder), lora=LoraSettings(rank=4, alpha=8, target_modules=layers))
    train = TrainSettings()
    learner = Learner([RoleSpec("policy", model, ("logprobs",), train)], train, TEMPERATURE, seed=0)
    perturb(learner, seed=0)
    return learner


@pytest.fixture(scope="module")
def run():
    """vLLM belongs to the event loop in which it was first called."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def learner(model_folder):
    return make_learner(model_folder("qwen3"))


@pytest.fixture(scope="module")
def generator(run, learner):
    async def start():
        spec = EngineSpec("vllm", learner.roles["policy"].spec, RolloutSettings(), longest_episode=500)
        generator = load_generator(spec)
        await transfer(learner, generator, 0)
        return generator

    generator = run(start())
    yield generator
    generator.close()


async def transfer(learner, generator, version):
    for bucket in buckets_of(learner, version):
        await generator.load_weights(bucket)


async def sample(generator, count, **sampling):
    settings = Sampling(**{"max_new_tokens": 20, "temperature": TEMPERATURE} | sampling)
    generator.submit({seed: Request(PROMPT, settings, seed) for seed in range(count)})
    replies = {}
    while len(replies) < count:
        replies |= await generator.collect()
    return list(replies.values())


def largest_gap(learner, replies):
    expected = logprobs_of(learner, [episode_of(PROMPT, reply) for reply in replies])
    return max(np.abs(reply.logprobs - own).max() for reply, own in zip(replies, expected, strict=True))


def test_each_version_is_sampled_with_no_prefix_from_an_earlier_one(run, learner, generator):
    for version in (1, 2):
        perturb(learner, version)
        assert largest_gap(learner, run(sample(generator, 4))) > 0.1
        run(transfer(learner, generator, version))
        run(generator.sleep())
        run(generator.wake())
        replies = run(sample(generator, 8))
        assert largest_gap(learner, replies) < 1e-3
        assert all((reply.versions == version).all() for reply in replies)


def test_samples_differ_ignore_the_models_own_stops_and_never_hold_a_padding_id(run, generator):
    replies = run(sample(generator, 32, temperature=2.0))
    sampled = np.stack([reply.token_ids for reply in replies])
    assert len(np.unique(sampled, axis=0)) == 32 and {reply.finish for reply in replies} == {"length"}
    assert sampled.max() == tiny.VOCABULARY - 1 and tiny.EOS in sampled[:, :-1]


def test_a_reply_ends_with_the_id_or_string_that_stopped_it(run, generator):
    stops = {"stop_ids": frozenset({tiny.END_OF_TURN}), "stop_strings": ("7", "ab")}
    tokenizer, endings = tiny.make_tokenizer(), ("<end>", "7", "ab")
    replies = run(sample(generator, 48, temperature=2.0, **stops))
    for reply in replies:
        text, earlier = tokenizer.decode(reply.token_ids), tokenizer.decode(reply.token_ids[:-1])
        assert text.endswith(endings) == (reply.finish == "stop") and len(reply.logprobs) == len(
            reply.token_ids
        )
        assert not any(ending in earlier for ending in endings)
    assert {"<end>", "7"} < {tokenizer.decode(reply.token_ids[-1:]) for reply in replies}


@pytest.mark.parametrize("narrowing", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}])
def test_greedy_and_truncated_sampling(run, learner, generator, narrowing):
    first = {int(reply.token_ids[0]) for reply in run(sample(generator, 6, max_new_tokens=1, **narrowing))}
    candidates = [episode_of(PROMPT, reply_of([token])) for token in range(tiny.VOCABULARY)]
    assert first == {int(np.argmax(logprobs_of(learner, candidates)))}


def test_abort_empties_the_engine_which_then_goes_on(run, learner, generator):
    async def abort():
        generator.submit({n: Request(PROMPT, Sampling(300), n) for n in range(100, 164)})
        await asyncio.sleep(0.2)
        requests = generator._engine._llm.output_processor
        running = requests.get_num_unfinished_requests()
        generator.abort()
        await asyncio.sleep(0.2)
        return running, requests.get_num_unfinished_requests()

    assert run(abort()) == (64, 0)
    run(transfer(learner, generator, 3))
    assert largest_gap(learner, run(sample(generator, 2))) < 1e-3


def test_a_reply_goes_on_from_new_weights(run, learner, generator, model_folder):
    newer = make_learner(model_folder("qwen3"))
    perturb(newer, 5)

    async def interrupted():
        await transfer(learner, generator, 4)
        replies = asyncio.create_task(sample(generator, 4, max_new_tokens=300))
        requests = generator._engine._llm.output_processor.request_states
        while not any(each.detokenizer.num_output_tokens() for each in requests.values()):
            await asyncio.sleep(0.001)
        await transfer(newer, generator, 5)
        return await replies

    replies = run(interrupted())
    assert any({*reply.versions} == {4, 5} for reply in replies)
    for reply in replies:
        before, after = (logprobs_of(each, [episode_of(PROMPT, reply)])[0] for each in (learner, newer))
        assert len(reply.token_ids) == 300
        np.testing.assert_allclose(reply.logprobs, np.where(reply.versions == 4, before, after), atol=1e-3)
