import json
from pathlib import Path

import numpy as np
import pytest
import torch

from rlhf.algorithms.advantages import assign_advantages, group_advantages, token_rewards
from rlhf.algorithms.aggregation import episode_weights
from rlhf.algorithms.correction import mismatch_weights
from rlhf.algorithms.kl import estimate_kl
from rlhf.algorithms.losses import policy_loss
from rlhf.algorithms.minibatches import split_for_updates, weigh
from rlhf.algorithms.schedules import learning_rate
from rlhf.episode import Reply
from rlhf.recipe.schema import AlgorithmSettings, TrainSettings
from tests.helpers import episode_of, reply_of

CASES = {
    case["name"]: case for case in json.loads(Path(__file__).with_name("vectors.json").read_text())["cases"]
}


def case(name):
    return CASES[name]["inputs"], CASES[name]["expected"]


def settings(**values):
    return AlgorithmSettings(name="grpo", **values)


def actions(rows, mask):
    """The action tokens of each row."""
    return [np.array(row)[np.array(keep, dtype=bool)] for row, keep in zip(rows, mask, strict=True)]


def scored(reward, group=0, length=2, finish="stop"):
    return episode_of([5], reply_of([6] * length, finish), group, reward=reward)


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_advantages_follow_group_ids_not_positions(name):
    given, expected = case(name)
    episodes = [
        scored(score, ord(group)) for score, group in zip(given["score"], given["group"], strict=True)
    ]
    assign_advantages(
        [episodes[i] for i in np.random.default_rng(0).permutation(7)], settings(advantage=name)
    )
    np.testing.assert_allclose(
        [e.advantages for e in episodes], np.c_[expected["advantages"]].repeat(2, 1), atol=1e-6
    )


@pytest.mark.parametrize("name", ["grpo", "rloo"])
@pytest.mark.parametrize("scores", [[0.35] * 8, [0.9] * 8, [0.1] * 3, [1.0]])
def test_equal_scores_and_lone_survivors_give_exactly_zero(name, scores):
    assert not group_advantages(np.array(scores), name).any()


def test_kl_in_the_reward():
    given, expected = case("token_rewards")
    old, reference, rewards = (
        actions(rows, given["mask"]) for rows in (given["logp_old"], given["logp_ref"], expected["rewards"])
    )
    algorithm = settings(advantage="rloo", kl_in="reward", kl_coef=given["beta"])
    episodes = [scored(score, length=len(old[row])) for row, score in enumerate(given["score"])]
    for row, episode in enumerate(episodes):
        episode.old_logprobs, episode.reference_logprobs = old[row], reference[row]
        np.testing.assert_allclose(token_rewards(episode, algorithm), rewards[row], atol=1e-9)
    assign_advantages(episodes, algorithm)
    assert episodes[0].advantages[0] == pytest.approx(rewards[0].sum() - rewards[1].sum())


@pytest.mark.parametrize(
    ("name", "correction"),
    [
        ("ppo_clip", "none"),
        ("ppo_clip_asymmetric", "none"),
        ("ppo_clip_asymmetric_dual", "none"),
        ("decoupled_token_truncated", "token_truncated"),
        ("decoupled_sequence_truncated", "sequence_truncated"),
        ("decoupled_token_masked", "token_masked"),
    ],
)
def test_policy_loss_and_its_gradient(name, correction):
    given, expected = case(name)
    algorithm = settings(
        clip_low=given["eps_low"],
        clip_high=given["eps_high"],
        dual_clip=given.get("dual_clip"),
        correction=correction,
    )
    rows = {
        key: actions(given.get(key, given["logp"]), given["mask"])
        for key in ("logp", "logp_old", "advantages", "logp_behaviour")
    }
    logprobs = [torch.tensor(row, requires_grad=True) for row in rows["logp"]]
    loss = 0
    for row, weight in enumerate(episode_weights(list(map(len, logprobs)), "token_mean", max_length=5)):
        ids = np.zeros(len(logprobs[row]), np.int32)
        episode = episode_of([0], Reply(ids, rows["logp_behaviour"][row], ids, "stop"))
        episode.old_logprobs, episode.advantages = rows["logp_old"][row], rows["advantages"][row]
        loss = loss + weight * policy_loss(logprobs[row], episode, algorithm).total
    loss.backward()
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-9)
    for row, gradient in zip(logprobs, actions(expected["grad_logp"], given["mask"]), strict=True):
        np.testing.assert_allclose(row.grad, gradient, atol=1e-9)


def test_a_sequence_is_masked_by_its_mean_ratio():
    algorithm = settings(correction="sequence_masked", correction_low=0.8, correction_high=1.25)
    kept = mismatch_weights(torch.tensor([1.0, -1.0]), torch.zeros(2), algorithm)
    np.testing.assert_allclose(kept, [np.e, 1 / np.e], rtol=1e-6)
    assert not mismatch_weights(torch.tensor([0.0, 0.5]), torch.zeros(2), algorithm).any()
    assert not mismatch_weights(torch.tensor([0.0, -0.5]), torch.zeros(2), algorithm).any()
    assert mismatch_weights(torch.ones(1), torch.zeros(1), settings(correction_cap=1.5)) == 1.5


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_kl_estimators(estimator):
    given, expected = case(f"kl_{estimator}")
    logprobs = torch.tensor(given["logp"], dtype=torch.float64, requires_grad=True)
    kl = estimate_kl(logprobs, torch.tensor(given["logp_ref"], dtype=torch.float64), estimator)
    kl.sum().backward()
    np.testing.assert_allclose(kl.detach(), expected["kl"], atol=1e-9)
    np.testing.assert_allclose(logprobs.grad, expected["grad_logp"], atol=1e-9)


@pytest.mark.parametrize(("estimator", "expected"), [(None, np.exp(-1.0)), ("k2", 0.5)])
def test_kl_in_the_loss_is_not_weighted_by_the_correction(estimator, expected):
    episode = scored(1.0, length=1)
    episode.advantages, episode.reference_logprobs = np.zeros(1), np.array([-2.0])
    loss = policy_loss(torch.tensor([-1.0]), episode, settings(kl_coef=0.5, kl_estimator=estimator))
    assert loss.total.item() == pytest.approx(0.5 * expected)


@pytest.mark.parametrize("mode", ["token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "fixed_length"])
def test_aggregation(mode):
    given, expected = case(f"aggregate_{mode}")
    losses = actions(given["token_loss"], given["mask"])
    weights = episode_weights(list(map(len, losses)), mode, given.get("max_length", 0))
    assert np.dot(weights, [row.sum() for row in losses]) == pytest.approx(expected["loss"], abs=1e-9)


@pytest.mark.parametrize("log_ratio", [200.0, -200.0])
def test_huge_log_ratios_keep_the_gradient_finite(log_ratio):
    episode = scored(1.0)
    episode.advantages = np.array([1.0, -1.0])
    episode.old_logprobs = episode.reference_logprobs = np.full(2, -log_ratio)
    logprobs = torch.zeros(2, requires_grad=True)
    policy_loss(logprobs, episode, settings(kl_coef=0.1, correction="sequence_masked")).total.backward()
    assert logprobs.grad.isfinite().all()


def test_episodes_without_advantage_are_skipped_but_stay_in_the_denominator():
    episodes = [scored(1.0), scored(0.0), scored(1.0, group=1), scored(1.0, group=1)]
    assign_advantages(episodes, settings())
    minibatch = weigh(episodes, settings(), max_length=2)
    assert (minibatch.episodes, minibatch.weights) == (episodes[:2], [1 / 8, 1 / 8])
    assert weigh(episodes, settings(kl_coef=0.1), max_length=2).episodes == episodes


def test_truncated_episodes_can_be_zeroed_or_masked():
    episodes = [scored(1.0), scored(3.0, finish="length")]
    assign_advantages(episodes, settings(advantage="rloo", truncated="zero"))
    assert episodes[0].advantages[0] == 1
    masking = settings(advantage="rloo", truncated="mask")
    assign_advantages(episodes, masking)
    assert episodes[0].advantages[0] == -2
    assert weigh(episodes, masking, max_length=2).episodes == episodes[:1]
    assert weigh(episodes[1:], masking, max_length=2) is None


def test_every_epoch_uses_every_episode_once():
    episodes = [scored(0.0, group=index // 2) for index in range(10)]
    parts = split_for_updates(episodes, epochs=2, size=4, random=np.random.default_rng(0))
    assert list(map(len, parts)) == [4, 4, 2] * 2
    assert {e for part in parts[:3] for e in part} == {e for part in parts[3:] for e in part} == set(episodes)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"schedule": "constant", "warmup_steps": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "warmup_steps": 2, "final_rate_share": 0.5}, [0.5, 1, 1, 0.75]),
        ({"schedule": "cosine", "warmup_steps": 1}, [1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(values, expected):
    train = TrainSettings(steps=4, learning_rate=1.0, **values)
    assert [learning_rate(step, train) for step in (1, 2, 3, 4)] == pytest.approx(expected)
