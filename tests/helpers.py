import asyncio
import functools
import io
import json
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import rlhf
from rlhf.algorithms.losses import policy_loss
from rlhf.algorithms.methods.base import MethodContext
from rlhf.algorithms.methods.choice import offline_method
from rlhf.algorithms.objective import Minibatch, Objective
from rlhf.episode import Context, Episode, Media, MediaSpan, Reply
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native.engine import NativeEngine
from rlhf.learning.learner import Learner
from rlhf.models.backbone import Backbone
from rlhf.models.role import Role, RoleSpec
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.models import LoraSettings, ModelSettings
from rlhf.recipe.train import TrainSettings
from tests.tiny import VOCABULARY
from tests.tiny_vision import picture


def model_settings(folder, lora=True, dtype="auto", **others):
    lora = LoraSettings(rank=4, alpha=8) if lora is True else lora or None
    return ModelSettings(path=str(folder), lora=lora, dtype=dtype, **others)


def make_learner(
    folder, lora=True, temperature=1.0, dtype="auto", others=(), model=(), perturbed=True, **train
):
    """A learner whose policy has moved away from the saved model."""
    train = TrainSettings(**train)
    policy = RoleSpec("policy", model_settings(folder, lora, dtype, **dict(model)), ("logprobs",), train)
    learner = Learner([policy, *others], train, temperature, seed=0)
    perturb(learner, seed=0, scale=perturbed * (0.1 if lora else 0.02))
    return learner


def whole_state(optimizer):
    """Each weight and its moments. Under ZeRO they are gathered with DeepSpeed's own functions."""
    if hasattr(optimizer, "state"):
        return dict(optimizer.state())
    from deepspeed import utils

    state = {}
    for name, weight in optimizer.trained.weights.items():
        state[name] = utils.safe_get_full_fp32_param(weight)
        state |= {
            f"{name}/{e}": utils.safe_get_full_optimizer_state(weight, e) for e in ("exp_avg", "exp_avg_sq")
        }
        state[f"{name}/step"] = optimizer.adam.states_of[optimizer.role][0]["step"]
    return state


def perturb(learner, seed, scale=0.1, role="policy"):
    random, optimizer = torch.Generator().manual_seed(seed), learner.optimizers[role]
    state = whole_state(optimizer)
    noise = {
        name: scale * torch.randn(state[name].shape, generator=random).to(state[name].device)
        for name in learner.roles[role].trainable
    }
    optimizer.restore(lambda key, start, stop: (state[key] + noise.get(key, 0)).flatten()[start:stop])


def policy_batch(episodes, weights=None, **algorithm):
    """Every episode with a weight of 1, unless others are given."""
    loss = partial(policy_loss, settings=AlgorithmSettings(name="grpo", **algorithm))
    reads = frozenset({"logprobs", "entropies"} if algorithm.get("entropy_coef") else {"logprobs"})
    weights = dict(zip(zip(episodes), weights or [1.0] * len(episodes), strict=True))
    return Minibatch([Objective("policy", reads, loss, weights)])


def stage_objectives(episodes, settings):
    """Those of an offline stage that reads no role of its own."""
    return asyncio.run(offline_method(MethodContext(settings, 8, None, None, None)).objectives(episodes))[0]


def logprobs_of(learner, episodes, role="policy"):
    return learner.forward_only(role, episodes, "logprobs")


def make_engine(folder, lora=True, dtype="auto", cache_tokens=4096, max_running=64, routes=False, **model):
    spec = RoleSpec("policy", model_settings(folder, lora, dtype, **model), ("logprobs",), TrainSettings())
    return NativeEngine(
        Role(Backbone(spec.model), spec, seed=0), cache_tokens, max_running, keeps_routes=routes
    )


def buckets_of(learner, version, max_bytes=4096):
    names = learner.buckets("policy", max_bytes)
    return [learner.weights("policy", version, names, index) for index in range(len(names))]


async def load(engine, buckets):
    generator = Generator(engine)
    for bucket in buckets:
        await generator.load_weights(bucket)


def transfer(learner, engine, version):
    asyncio.run(load(engine, buckets_of(learner, version)))


def generate(engine, requests):
    async def run():
        return await asyncio.gather(*map(engine.generate, requests))

    return asyncio.run(run())


def mixed_requests():
    random = np.random.default_rng(0)
    system = tokens(random, 7)
    prompts = [np.concatenate([system, tokens(random, length)]) for length in (1, 9, 22)]
    return [Request(prompts[seed % 3], Sampling(3 + 2 * seed), seed) for seed in range(12)]


def assert_same_replies(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.token_ids.tolist() == theirs.token_ids.tolist()
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


def sees(folder):
    return folder is not None and (folder / "processor_config.json").exists()


@functools.cache
def stock_processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


def stock_image_inputs(model, token_ids, media):
    """What the stock processor gives beside the token ids."""
    if not media:
        return {}
    processor = stock_processor(model.config.name_or_path)
    images = [Image.open(io.BytesIO(each.media.data)) for each in media]
    inputs = processor(
        text=[" ".join([processor.image_token] * len(images))], images=[images], return_tensors="pt"
    )
    is_patch = (token_ids == model.config.image_token_id).long()
    return {
        name: is_patch if name.endswith("token_type_ids") else each
        for name, each in inputs.items()
        if name not in ("input_ids", "attention_mask")
    }


def followed_by_image(folder, context, seed):
    """A context, an image in the stock processor's tokens, and one more token. A text model gets no image."""
    context = context if isinstance(context, Context) else Context(context)
    if not sees(folder):
        return context
    processor, data = stock_processor(folder), picture(seed, (24, 16) if seed % 2 else (16, 32))
    images = [[Image.open(io.BytesIO(data))]]
    ids = processor(text=[f"{processor.image_token}a"], images=images, add_special_tokens=False)["input_ids"][
        0
    ]
    patches = len(context.token_ids) + np.flatnonzero((ids := np.asarray(ids)) == VOCABULARY)
    span = MediaSpan(int(patches[0]), int(patches[-1]) + 1, Media(data))
    return Context(np.concatenate([context.token_ids, ids], dtype=np.int32), [*context.media, span])


def followed_by(context, token_ids):
    return Context(np.concatenate([context.token_ids, token_ids], dtype=np.int32), context.media)


def stock_model(folder, base_folder=None):
    """The eager model that stock transformers and peft load from `folder`."""
    is_adapter = (folder / "adapter_config.json").exists()
    base = base_folder if is_adapter else folder
    auto = transformers.AutoModelForImageTextToText if sees(base) else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(base, attn_implementation="eager")
    return (peft.PeftModel.from_pretrained(model, folder, is_trainable=True) if is_adapter else model).eval()


def stock_twin(learner, base_folder, scratch):
    (scratch / "twin").mkdir(exist_ok=True)
    learner.save_model("policy", scratch / "twin", True, {})
    return stock_model(scratch / "twin", base_folder)


def stock_logprobs(model, episode, temperature=1.0):
    """One sequence at a time, with nothing packed, padded or cached."""
    found = []
    for sequence in episode.sequences:
        tokens = torch.tensor(sequence.token_ids).long()
        images = stock_image_inputs(model, tokens[None, :-1], sequence.media)
        known = None if hasattr(model.config, "vision_config") else VOCABULARY
        logits = (
            model(input_ids=tokens[None, :-1], use_cache=False, **images).logits[0, :, :known] / temperature
        )
        found.append(logits.log_softmax(-1).gather(-1, tokens[1:, None])[:, 0][sequence.action_mask[1:]])
    return torch.cat(found)


def tokens(random, count):
    return random.integers(VOCABULARY, size=count, dtype=np.int32)


def reply_of(token_ids, finish="stop", logprob=-3.0):
    count = len(token_ids)
    return Reply(
        np.array(token_ids, np.int32), np.full(count, logprob, np.float32), np.zeros(count, np.int32), finish
    )


def episode_of(context, reply, group=0, sample=0, reward=None):
    episode = Episode("task", group, sample, reward=reward)
    context = context if isinstance(context, Context) else Context(np.array(context, np.int32))
    episode.add_turn(context.token_ids, reply, context.media)
    return episode


def branching_episodes(folder=None):
    """Shared system text, shared first words, a duplicate, a second turn and a rewritten history.

    They are longer than any window, and together longer than a block of the attention.
    For a vision model's folder, the prompts and the later turns show images.
    """
    random = np.random.default_rng(0)
    system, episodes = tokens(random, 9), []
    for group, length in enumerate((20, 3, 75)):
        prompt, opening = (
            np.concatenate([system[: 9 * (group < 2)], tokens(random, length)]),
            tokens(random, 3),
        )
        prompt = followed_by_image(folder, prompt, group)
        replies = [tokens(random, 1), opening, opening, np.concatenate([opening, tokens(random, 14)])]
        episodes += [
            episode_of(prompt, reply_of(reply), group, sample) for sample, reply in enumerate(replies)
        ]
    for episode, dropped in ((episodes[3], 0), (episodes[7], 5)):
        history = episode.sequences[0].before(len(episode.sequences[0]) - dropped)
        context = followed_by_image(folder, followed_by(history, tokens(random, 8)), 1)
        episode.add_turn(context.token_ids, reply_of(tokens(random, 5)), context.media)
    for episode in episodes:
        episode.advantages = random.normal(size=episode.action_count).astype(np.float32)
    return episodes


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    actual, expected = (
        torch.cat([side[name].flatten() for name in sorted(side)]) for side in (actual, expected)
    )
    assert expected.norm() > 0
    return float((actual - expected).norm() / expected.norm())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(recipe, *overrides):
    """Runs in this process, and returns the metrics."""
    return read_lines(rlhf.train(recipe, overrides, local=True).parent / "metrics.jsonl")


def episodes_of(recipe, step):
    return read_lines(recipe.parent / f"run/episodes/step-{step:06d}.jsonl")


def write_lines(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def without_times(run):
    lines, measured = read_lines(run / "metrics.jsonl"), ("time/", "speed/", "memory/")
    return [{key: value for key, value in line.items() if not key.startswith(measured)} for line in lines]


def assert_same_run(actual, expected):
    assert without_times(actual) == without_times(expected)
    ours, theirs = (load_file(next((run / "final").glob("*.safetensors"))) for run in (actual, expected))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def rlhf_command(*arguments):
    return [sys.executable, "-m", "rlhf", *map(str, arguments)]


def run_command(command, input="", timeout=300, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, input=input, **options)


def need(condition, reason):
    """Skips on a user's machine. CI has to run the test."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def refusal(recipe, *overrides):
    """The message with which a run stops before its first step."""
    with pytest.raises(rlhf.InputError) as caught:
        train(recipe, *overrides)
    assert not recipe.with_name("run").joinpath("metrics.jsonl").exists()
    return str(caught.value)


def stock_classifier(folder, **options):
    if (folder / "adapter_config.json").exists():
        return peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, **options).eval()
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options).eval()


def resend_earlier_weights(monkeypatch, at_version):
    """That version arrives with its number and checksum in order, and the weights of the one before."""
    weights, sent = Learner.weights, {}

    def replaced(learner, role, version, *rest):
        sent.setdefault(version, {name: e.detach().clone() for name, e in learner.roles[role].body.items()})
        with patch.dict(learner.roles, {role: SimpleNamespace(body=sent[version - (version == at_version)])}):
            return weights(learner, role, version, *rest)

    monkeypatch.setattr(Learner, "weights", replaced)
