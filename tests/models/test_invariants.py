"""The design's invariants, each against the stock eager model."""

import numpy as np
import pytest
import torch

import rlhf
from rlhf.episode import Context
from rlhf.generation.interface import Request, Sampling
from rlhf.learning.learner import Learner
from rlhf.models.adapters import tower_names
from rlhf.models.role import RoleSpec
from rlhf.recipe.train import TrainSettings
from tests import tiny, tiny_vision
from tests.helpers import (
    assert_same_run,
    branching_episodes,
    episode_of,
    followed_by,
    followed_by_image,
    generate,
    logprobs_of,
    make_engine,
    make_learner,
    model_settings,
    perturb,
    policy_batch,
    relative_error,
    sees,
    stock_logprobs,
    stock_model,
    stock_twin,
    tokens,
    transfer,
    write_lines,
)

every_model = pytest.mark.parametrize("architecture", [*tiny.MODELS, *tiny_vision.MODELS])
lora_and_full = pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])


@every_model
@pytest.mark.parametrize(("lora", "temperature"), [(True, 0.6), (False, 1.3)])
def test_sampler_learner_and_stock_agree(model_folder, tmp_path, architecture, lora, temperature):
    folder, random = model_folder(architecture), np.random.default_rng(0)
    learner, engine = make_learner(folder, lora, temperature), make_engine(folder, lora)
    system = tokens(random, 10)
    system = followed_by_image(folder, system, 0)
    prompts = [
        followed_by(system, tokens(random, 1)),
        followed_by_image(folder, followed_by(system, tokens(random, 15)), 1),
    ]
    contexts = [prompt for prompt in (*prompts, Context(tokens(random, 1))) for _ in range(3)]
    # The stock model cannot be given a sampled placeholder, so a reply ends at one.
    stops = frozenset({tiny.VOCABULARY, tiny.VOCABULARY + 1} if sees(folder) else ())
    requests = [
        Request(c.token_ids, Sampling(4 + 5 * (seed % 3), temperature, stop_ids=stops), seed, media=c.media)
        for seed, c in enumerate(contexts)
    ]
    for version in (1, 2):  # the second round would be served from a stale cache or a stale merge
        perturb(learner, version, scale=0.03)
        transfer(learner, engine, version)
        episodes = [
            episode_of(c, reply) for c, reply in zip(contexts, generate(engine, requests), strict=True)
        ]
        stock = stock_twin(learner, folder, tmp_path)
        for episode, logprobs in zip(episodes, logprobs_of(learner, episodes), strict=True):
            expected = stock_logprobs(stock, episode, temperature).detach().numpy()
            np.testing.assert_allclose(episode.sampler_logprobs, expected, atol=2e-4)
            np.testing.assert_allclose(logprobs, expected, atol=2e-4)
            assert episode.sequences[0].versions[-1] == version


@every_model
@lora_and_full
def test_the_gradient_is_the_stock_one_however_the_batch_is_laid_out(
    model_folder, tmp_path, architecture, lora
):
    folder, episodes = model_folder(architecture), branching_episodes(model_folder(architecture))
    weights = np.random.default_rng(1).uniform(size=len(episodes)).tolist()
    minibatch = policy_batch(episodes, weights, correction="none")
    settings = {"lora": lora, "temperature": 0.8}
    stock = stock_twin(make_learner(folder, **settings), folder, tmp_path)
    for episode, weight in zip(episodes, weights, strict=True):
        (-weight * torch.tensor(episode.advantages) * stock_logprobs(stock, episode, 0.8)).sum().backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): torch.zeros_like(weight)
        if weight.grad is None
        else weight.grad
        for name, weight in stock.named_parameters()
        if weight.requires_grad and name not in tower_names(stock)
    }
    for budget, checkpointing in ((1, False), (50, True), (10_000, False)):
        learner = make_learner(
            folder, **settings, microbatch_tokens=budget, activation_checkpointing=checkpointing
        )
        learner.accumulate_gradient("policy", minibatch)
        assert relative_error(learner.optimizers["policy"].gradients(), expected) < 1e-4


@every_model
@lora_and_full
def test_the_reference_and_frozen_weights_never_change(model_folder, architecture, lora):
    folder, episodes = model_folder(architecture), branching_episodes(model_folder(architecture))
    frozen = RoleSpec("reference", model_settings(folder, lora), ("logprobs",))
    learner = make_learner(folder, lora, others=[frozen] * lora, weight_decay=0.1)
    reference = learner if lora else Learner([frozen], TrainSettings(), temperature=1.0, seed=0)
    weights = dict(learner.backbone.model.named_parameters())
    before = {name: weight.clone() for name, weight in weights.items()}
    for episode, logprobs in zip(episodes, logprobs_of(reference, episodes, "reference"), strict=True):
        episode.reference_logprobs = logprobs
    for _ in range(2):
        learner.update("policy", policy_batch(episodes, kl_coef=0.1), learning_rate=0.01)
        again = logprobs_of(reference, episodes, "reference")
    stock = stock_model(folder)
    for episode, logprobs in zip(episodes, again, strict=True):
        assert np.array_equal(logprobs, episode.reference_logprobs)
        np.testing.assert_allclose(logprobs, stock_logprobs(stock, episode).detach(), atol=2e-4)
    changed = {
        name.replace(".adapter0", "")
        for name, weight in weights.items()
        if not torch.equal(weight, before[name])
    }
    assert changed == set(learner.roles["policy"].trainable)
    assert all("lora_" in name for name in changed) == lora


@every_model
def test_a_resumed_run_ends_as_an_unbroken_one(recipe, tmp_path, model_folder, architecture):
    settings = [f"model.path={model_folder(architecture)}", "train.epochs=2", "train.minibatch_episodes=8"]
    if sees(model_folder(architecture)):
        for n in range(7):
            (tmp_path / f"{n}.png").write_bytes(tiny_vision.picture(n))
        write_lines(tmp_path / "train.jsonl", *({"prompt": "what?", "image": f"{n}.png"} for n in range(7)))
    rlhf.train(recipe, [*settings, f"output_dir={tmp_path / 'unbroken'}"], local=True)
    rlhf.train(recipe, [*settings, "train.steps=2"], local=True)
    rlhf.train(recipe, settings, local=True)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
