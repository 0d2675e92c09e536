"""A reference that follows the policy, against the stock model with averaged weights."""

import asyncio

import numpy as np
import pytest
import torch

from rlhf.learning.learner import Learner
from rlhf.models.moving_average import MovingAverage, truncated
from rlhf.models.role import RoleSpec
from rlhf.recipe.train import TrainSettings
from tests.helpers import (
    branching_episodes,
    buckets_of,
    logprobs_of,
    make_learner,
    model_settings,
    perturb,
    stock_logprobs,
    stock_model,
    stock_twin,
)


def test_an_adapters_change_is_averaged_and_not_its_factors():
    up, down = "layer.lora_B.weight", "layer.lora_A.weight"
    own = {up: torch.tensor([[0.0, 0.0]]), down: torch.tensor([[1.0], [0.0]])}
    average = MovingAverage(own, 0.5, {"layer": 1.0}, torch.device("cpu"))
    assert average.follow({up: torch.tensor([[2.0]]), down: torch.tensor([[3.0]])}) == 0
    assert float(own[up] @ own[down]) == pytest.approx(3)


def test_truncation_keeps_the_largest_directions_and_reports_the_rest():
    up, down, lost = truncated(torch.diag(torch.tensor([1.0, 3.0, 2.0])), torch.eye(3), 2)
    torch.testing.assert_close(up @ down, torch.diag(torch.tensor([0.0, 3.0, 2.0])))
    assert lost == pytest.approx(1)


def test_steps_too_small_for_bf16_still_add_up():
    own = {"weight": torch.ones(1, dtype=torch.bfloat16)}
    average = MovingAverage(own, 0.999, {}, torch.device("cpu"))
    for _ in range(100):
        average.follow({"weight": torch.tensor([2.0])})
    assert float(own["weight"]) == pytest.approx(2 - 0.999**100, abs=4e-3)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "whole"])
def test_it_gives_the_logprobs_of_the_averaged_model(model_folder, tmp_path, lora):
    folder, episodes = model_folder(), branching_episodes()[:4]
    moving = RoleSpec("reference", model_settings(folder, lora), ("logprobs",), decay=0.75)
    learner = make_learner(folder, lora, others=[moving] * lora)
    holder = learner if lora else Learner([moving], TrainSettings(), 1.0, seed=0)
    expected = stock_model(folder)
    for seed in (1, 2):
        perturb(learner, seed, 0.1 if lora else 0.02)
        before = logprobs_of(learner, episodes)
        for bucket in buckets_of(learner, 0, 2**30 if lora else 4096):
            assert asyncio.run(holder.follow(bucket)) < 1e-8
        np.testing.assert_array_equal(*map(np.concatenate, (before, logprobs_of(learner, episodes))))
        policy = stock_twin(learner, folder, tmp_path)
        weights = dict((policy.merge_and_unload() if lora else policy).named_parameters())
        for name, weight in expected.named_parameters():
            weight.detach().lerp_(weights[name].detach(), 0.25)
    for episode, found in zip(episodes, logprobs_of(holder, episodes, "reference"), strict=True):
        np.testing.assert_allclose(found, stock_logprobs(expected, episode).detach(), atol=1e-4)
