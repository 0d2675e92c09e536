"""Routing replay, adapters on fused experts, and the metric of their load."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from rlhf.generation.interface import Request, Sampling
from rlhf.models.experts import ROUTES, fused_experts
from rlhf.models.role import RoleSpec
from rlhf.recipe.models import LoraSettings
from tests import tiny
from tests.helpers import (
    branching_episodes,
    episode_of,
    generate,
    logprobs_of,
    make_engine,
    make_learner,
    model_settings,
    policy_batch,
    refusal,
    relative_error,
    stock_logprobs,
    stock_model,
    stock_twin,
    tokens,
    train,
    transfer,
)

MIXTURES = ["qwen2_moe", "qwen3_next", "gpt_oss", "granite_hybrid", "nemotron_h"]
WITH_EXPERTS = LoraSettings(rank=4, alpha=8, experts=True)


def disturbed_episodes(folder, learner, noise=0.05):
    """Sampled by an engine whose routers have noise on their weights, and so often choose other experts."""
    engine, random = make_engine(folder, lora=False, routes=True), np.random.default_rng(0)
    transfer(learner, engine, 0)
    model, generator = engine._backbone.model, torch.Generator().manual_seed(0)
    for block in (model.get_submodule(name.removesuffix(".experts")) for name in fused_experts(model)):
        router = getattr(block, "router", None) or block.gate
        weight = next(each for each in router.parameters() if each.ndim == 2).detach()
        weight += noise * weight.std() * torch.randn(weight.shape, generator=generator)
    prompts = [tokens(random, length) for length in (12, 30, 7, 18)]
    requests = [Request(prompts[seed % 4], Sampling(40), seed) for seed in range(16)]
    replies = generate(engine, requests)
    episodes = [episode_of(each.context, reply) for each, reply in zip(requests, replies, strict=True)]
    for episode in episodes:
        episode.advantages = random.normal(size=episode.action_count).astype(np.float32)
    return episodes


def gap(learner, episodes):
    found = np.concatenate(logprobs_of(learner, episodes))
    return np.abs(found - np.concatenate([each.sampler_logprobs for each in episodes])).mean()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """As in a real one, many experts have nearly equal scores, and a swap of two changes much."""
    sizes = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    with patch.dict(tiny.MODELS, qwen3_moe=("qwen3_moe", tiny.LLAMA | sizes | {"head_dim": 8})):
        return tiny.save_model("qwen3_moe", tmp_path_factory.mktemp("qwen3_moe"))


def test_replay_cuts_the_gap_to_a_disturbed_sampler_fivefold(mixture):
    learner = make_learner(mixture, lora=False)
    episodes = disturbed_episodes(mixture, learner, noise=0.02)
    replayed = gap(learner, episodes)
    for episode in episodes:
        del episode.sequences[0].arrays[ROUTES]
    print(f"The gap is {gap(learner, episodes):.4f}, and {replayed:.4f} with replay.")
    assert 0 < 5 * replayed < gap(learner, episodes)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_gradient_under_replay_is_that_of_a_plain_loop_over_the_stated_experts(
    mixture, tmp_path, checkpointing
):
    learner = make_learner(mixture, lora=False, activation_checkpointing=checkpointing, microbatch_tokens=200)
    episodes, stock = disturbed_episodes(mixture, learner, noise=0.3), stock_twin(learner, mixture, tmp_path)

    def plain(block, chosen):
        def forward(hidden):
            scores = (hidden[0] @ block.gate.weight.T).softmax(-1).gather(-1, chosen)
            gate, up = torch.einsum("td,tkid->tki", hidden[0], block.experts.gate_up_proj[chosen]).chunk(
                2, -1
            )
            outputs = torch.einsum("tki,tkdi->tkd", silu(gate) * up, block.experts.down_proj[chosen])
            return (outputs * (scores / scores.sum(-1, keepdim=True))[..., None]).sum(1)[None]

        return forward

    for episode in episodes:
        routes = torch.tensor(episode.sequences[0].arrays[ROUTES][1:]).long() - 1
        for index, layer in enumerate(stock.model.layers):
            layer.mlp.forward = plain(layer.mlp, routes[:, index])
        (-torch.tensor(episode.advantages) * stock_logprobs(stock, episode)).sum().backward()
    learner.accumulate_gradient("policy", policy_batch(episodes, correction="none"))
    actual, expected = (
        learner.optimizers["policy"].gradients(),
        {n: w.grad for n, w in stock.named_parameters()},
    )
    routers = [name for name in expected if name.endswith("mlp.gate.weight")]
    assert relative_error(*({name: side[name] for name in routers} for side in (actual, expected))) < 1e-4
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("architecture", MIXTURES)
def test_each_kind_of_router_takes_the_samplers_experts(model_folder, architecture):
    learner = make_learner(folder := model_folder(architecture), lora=False)
    episode = disturbed_episodes(folder, learner, noise=1.0)[1]
    routes = episode.sequences[0].arrays[ROUTES][1:] - 1
    logprobs_of(learner, [episode])
    assert np.array_equal(learner.backbone.routing.chosen[: len(routes)], routes)
    del episode.sequences[0].arrays[ROUTES]
    logprobs_of(learner, [episode])
    assert not np.array_equal(np.sort(learner.backbone.routing.chosen[: len(routes)]), np.sort(routes))


@pytest.mark.parametrize("architecture", ["qwen2_moe", "gpt_oss", "nemotron_h", "qwen3_5_moe_vl"])
def test_an_adapter_on_the_experts_is_stock_pefts(model_folder, tmp_path, architecture):
    folder = model_folder(architecture)
    reference = RoleSpec("reference", model_settings(folder), ("logprobs",))
    learner, episodes = make_learner(folder, WITH_EXPERTS, others=[reference]), branching_episodes(folder)
    stock = stock_twin(learner, folder, tmp_path)
    for episode in episodes:
        (-torch.tensor(episode.advantages) * stock_logprobs(stock, episode)).sum().backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
        for name, weight in stock.named_parameters()
        if weight.requires_grad
    }
    learner.accumulate_gradient("policy", policy_batch(episodes, correction="none"))
    assert any(".experts." in name for name in expected)
    assert relative_error(learner.optimizers["policy"].gradients(), expected) < 1e-4
    unchanged = stock_logprobs(stock_model(folder), episodes[3]).detach()
    np.testing.assert_allclose(logprobs_of(learner, episodes[3:4], "reference")[0], unchanged, atol=2e-4)
    again = make_learner(tmp_path / "twin", perturbed=False)
    np.testing.assert_allclose(
        *(np.concatenate(logprobs_of(e, episodes)) for e in (again, learner)), atol=1e-5
    )


@pytest.mark.parametrize("more", [[], ["rollout.one_copy=true", "algorithm=ppo"]], ids=["grpo", "ppo"])
def test_a_run_replays_routes_adapts_experts_and_logs_their_load(recipe, mixture, more):
    settings = f"model.path={mixture}", "rollout.routing_replay=true", "model.lora.experts=true"
    for line in train(recipe, *settings, "train.steps=3", *more)[1:]:
        assert line["policy/logprob_gap"] < 1e-4 and 1 < line["policy/expert_imbalance"] <= 16 / 2


def test_the_imbalance_is_the_busiest_experts_load_over_the_mean(mixture, tmp_path):
    learner, episode = make_learner(mixture), branching_episodes()[-1]
    inputs = torch.tensor(episode.sequences[0].token_ids[None, :-1]).long()
    logits = stock_twin(learner, mixture, tmp_path)(input_ids=inputs, output_router_logits=True).router_logits
    loads = torch.stack([each.topk(2).indices.flatten().bincount(minlength=16) for each in logits]).float()
    found, _ = learner.update("policy", policy_batch([episode]), 0.0).metrics["policy/expert_imbalance"]
    assert found == pytest.approx(float((loads.amax(1) / loads.mean(1)).mean()))


@pytest.mark.parametrize(
    "setting",
    [
        "rollout.routing_replay=true",
        "model.lora.experts=true",
        "model.train_tower=true",
        "model.processor_kwargs={a: 1}",
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(recipe, setting):
    assert refusal(recipe, setting).startswith(f"{setting.partition('=')[0]} is for a model that")
