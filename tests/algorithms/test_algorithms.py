import json
from pathlib import Path

import numpy as np
import pytest
import torch

from rlhf.algorithms.advantages import assign_advantages, group_advantages
from rlhf.algorithms.filters import mixed_groups, with_enough_advantage
from rlhf.algorithms.kl import adapted_kl_coef, estimate_kl
from rlhf.algorithms.losses import mismatch_weights, policy_loss, value_loss
from rlhf.algorithms.methods.preferences import pair_loss
from rlhf.algorithms.methods.supervised import bradley_terry, value_regression
from rlhf.algorithms.minibatches import episode_weights, policy_objective, split_for_updates
from rlhf.algorithms.objective import Forward, Segments
from rlhf.algorithms.returns import whiten
from rlhf.algorithms.schedules import learning_rate
from rlhf.algorithms.shaping import shaped_score, token_rewards
from rlhf.episode import Reply
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.presets import PRESETS
from rlhf.recipe.train import TrainSettings
from tests.helpers import branching_episodes, episode_of, reply_of

CASES = {
    case["name"]: case
    for case in json.loads((Path(__file__).parents[1] / "vectors.json").read_text())["cases"]
}


def case(name):
    return CASES[name]["inputs"], CASES[name]["expected"]


def settings(**values):
    return AlgorithmSettings(name="grpo", **values)


def forward(episode, **outputs):
    return Forward([episode], outputs)


def trained(episodes, algorithm):
    objective = policy_objective(episodes, algorithm, max_length=2)
    return objective and {episode: weight for (episode,), weight in objective.weights.items()}


def actions(rows, mask):
    """The action tokens of each row."""
    return [np.array(row)[np.array(keep, dtype=bool)] for row, keep in zip(rows, mask, strict=True)]


def scored(reward, group=0, length=2, finish="stop"):
    return episode_of([5], reply_of([6] * length, finish), group, reward=reward)


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
def test_advantages_follow_group_ids_not_positions(name):
    given, expected = case(name)
    episodes = [
        scored(score, ord(group)) for score, group in zip(given["score"], given["group"], strict=True)
    ]
    assign_advantages(
        [episodes[i] for i in np.random.default_rng(0).permutation(7)], settings(advantage=name), 2
    )
    np.testing.assert_allclose(
        [e.advantages for e in episodes], np.c_[expected["advantages"]].repeat(2, 1), atol=1e-6
    )


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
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
        np.testing.assert_allclose(token_rewards(episode, episode.reward, algorithm), rewards[row], atol=1e-9)
    assign_advantages(episodes, algorithm, 2)
    assert episodes[0].advantages[0] == pytest.approx(rewards[0].sum() - rewards[1].sum())


def assert_loss_and_gradient(given, expected, algorithm, episodes=None):
    rows = {
        key: actions(given.get(key, given["logp"]), given["mask"])
        for key in ("logp", "logp_old", "logp_behaviour")
    }
    logprobs = [torch.tensor(row, requires_grad=True) for row in rows["logp"]]
    if episodes is None:
        advantages = np.broadcast_to(np.c_[given["advantages"]], np.shape(given["mask"]))
        episodes = []
        for row, sampled in enumerate(rows["logp_behaviour"]):
            ids = np.zeros(len(sampled), np.int32)
            episodes.append(episode_of([0], Reply(ids, sampled, ids, "stop")))
            episodes[-1].advantages = actions(advantages, given["mask"])[row]
    for episode, old in zip(episodes, rows["logp_old"], strict=True):
        episode.old_logprobs = old
    together = Forward(episodes, {"logprobs": torch.cat(logprobs)})
    weights = episode_weights(list(map(len, logprobs)), algorithm.aggregation, max_length=5)
    loss = policy_loss(together, algorithm).total @ together.constant(weights)
    loss.backward()
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-6)
    for row, gradient in zip(logprobs, actions(expected["grad_logp"], given["mask"]), strict=True):
        np.testing.assert_allclose(row.grad, gradient, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("ppo_clip", {}),
        ("ppo_clip_asymmetric", {}),
        ("ppo_clip_asymmetric_dual", {}),
        ("decoupled_token_truncated", {"correction": "token_truncated"}),
        ("decoupled_sequence_truncated", {"correction": "sequence_truncated"}),
        ("decoupled_token_masked", {"correction": "token_masked"}),
        ("gspo", {"loss": "gspo", "aggregation": "seq_mean_token_mean"}),
        ("cispo", {"loss": "cispo"}),
        ("cispo_two_sided", {"loss": "cispo"}),
    ],
)
def test_policy_loss_and_its_gradient(name, parts):
    given, expected = case(name)
    keys = {
        "eps_low": "clip_low",
        "eps_high": "clip_high",
        "dual_clip": "dual_clip",
        "w_min": "weight_min",
        "w_max": "weight_max",
    }
    stated = {ours: given[theirs] for theirs, ours in keys.items() if theirs in given}
    assert_loss_and_gradient(given, expected, settings(**({"correction": "none"} | stated | parts)))


@pytest.mark.parametrize("name", ["remax", "remax_plain"])
def test_remax(name):
    given, expected = case(name)
    parts = {"advantage": "remax", "loss": "reinforce", "kl_in": "advantage", "correction": "none"}
    algorithm, episodes = settings(**parts, gamma=given["gamma"], kl_coef=given["beta"]), []
    for row, reference in enumerate(actions(given["logp_ref"], given["mask"])):
        episodes.append(scored(given["score"][row], length=len(reference)))
        episodes[-1].baseline, episodes[-1].reference_logprobs = scored(given["greedy_score"][row]), reference
    assign_advantages(episodes, algorithm, 5)
    assert_loss_and_gradient(given, expected, algorithm, episodes)


@pytest.mark.parametrize(("level", "unit"), [("token", "token"), ("turn", "turn"), ("trajectory", "episode")])
def test_loop(level, unit):
    given, expected = case(f"loop_{level}")
    episodes = []
    for turns, advantage in zip(actions(given["turn"], given["mask"]), given["advantages"], strict=True):
        episodes.append(scored(0, length=len(turns)))
        episodes[-1].turn_ends = np.bincount(turns).cumsum().tolist()
        episodes[-1].advantages = np.full(len(turns), advantage)
    parts = PRESETS["loop"]["algorithm"] | {"ratio_per": unit, "correction": "none"}
    assert_loss_and_gradient(given, expected, settings(**parts), episodes)


def test_loop_drops_episodes_with_little_advantage():
    given, expected = case("loop_advantage_filter")
    episodes = [
        scored(score, ord(group)) for score, group in zip(given["score"], given["group"], strict=True)
    ]
    assign_advantages(episodes, settings(**PRESETS["loop"]["algorithm"]), max_length=2)
    kept = with_enough_advantage(episodes, given["threshold"])
    assert [each in kept for each in episodes] == expected["keep"]


def test_a_turns_reward_is_on_its_last_action():
    episode = scored(3.0)
    episode.add_turn(np.array([5, 6, 6, 9, 9], np.int32), reply_of([7, 7, 7]))
    episode.turn_rewards = {0: 0.5, 1: 1.0}
    assert token_rewards(episode, 3.0, settings()).tolist() == [0, 0.5, 0, 0, 2.5]


def with_rewards(given):
    """Episodes whose token rewards, at a KL coefficient of 1, are the given ones."""
    episodes = []
    for rewards in actions(given["rewards"], given["mask"]):
        episodes.append(scored(0.0, length=len(rewards)))
        episodes[-1].old_logprobs, episodes[-1].reference_logprobs = np.zeros(len(rewards)), rewards
    return episodes


def assert_rows(episodes, field, expected, mask):
    for episode, row in zip(episodes, actions(expected, mask), strict=True):
        np.testing.assert_allclose(getattr(episode, field), row, atol=1e-6)


@pytest.mark.parametrize("name", ["gae_observation_gap", "gae_observation_gap_default"])
@pytest.mark.parametrize("whitened", [False, True])
def test_gae(name, whitened):
    given, expected = case(name)
    episodes = with_rewards(given)
    for episode, values in zip(episodes, actions(given["values"], given["mask"]), strict=True):
        episode.values = values
    parts = {
        "advantage": "gae",
        "kl_in": "reward",
        "kl_coef": 1.0,
        "gamma": given["gamma"],
        "lam": given["lam"],
    }
    assign_advantages(episodes, settings(**parts, whiten=whitened), 5)
    assert_rows(episodes, "returns", expected["returns"], given["mask"])
    assert_rows(
        episodes, "advantages", expected["whitened_advantages" if whitened else "advantages"], given["mask"]
    )


@pytest.mark.parametrize("name", ["reinforce_pp", "reinforce_pp_observation_gap"])
def test_reinforce_pp(name):
    given, expected = case(name)
    episodes = with_rewards(given)
    assign_advantages(
        episodes, settings(advantage="reinforce_pp", whiten=True, kl_in="reward", kl_coef=1.0), 5
    )
    assert_rows(episodes, "advantages", expected["advantages"], given["mask"])


def test_reinforce_pp_with_a_group_baseline():
    given, expected = case("reinforce_pp_baseline")
    rows = zip(given["score"], given["group"], given["mask"], strict=True)
    episodes = [scored(score, ord(group), int(sum(mask))) for score, group, mask in rows]
    assign_advantages(episodes, settings(advantage="reinforce_pp_baseline", whiten=True), 5)
    assert_rows(episodes, "advantages", expected["advantages"], given["mask"])


@pytest.mark.parametrize(("final_value", "expected"), [("last", [1.5, 1, 0]), ("zero", [1.25, 0.5, -1])])
def test_dvpo_follows_the_whitened_values_and_ignores_the_score(final_value, expected):
    episode = scored(100.0, length=3)
    episode.values = np.array([10.0, 20.0, 30.0])  # whitened: -1, 0, 1
    assign_advantages([episode], settings(advantage="dvpo", lam=0.5, final_value=final_value), 5)
    np.testing.assert_allclose(episode.advantages, expected, atol=1e-6)


@pytest.mark.parametrize("rows", [[[0.9] * 3, [0.9] * 5], [[2.0]]])
def test_whitening_equal_values_gives_exactly_zero(rows):
    assert not np.concatenate(whiten(list(map(np.array, rows)))).any()


def test_value_loss():
    given, expected = case("value_loss_clipped")
    rows = zip(
        *(actions(given[key], given["mask"]) for key in ("values", "values_old", "returns")), strict=True
    )
    loss, leaves = 0, []
    for values, old, returns in rows:
        episode = scored(0.0, length=len(values))
        episode.values, episode.returns = old, returns
        leaves.append(torch.tensor(values, requires_grad=True))
        loss = loss + value_loss(forward(episode, values=leaves[-1]), given["clip"]).total / np.sum(
            given["mask"]
        )
    loss.backward()
    assert loss.item() == pytest.approx(expected["loss"])
    for leaf, gradient in zip(leaves, actions(expected["grad_values"], given["mask"]), strict=True):
        np.testing.assert_allclose(leaf.grad, gradient, atol=1e-9)


def test_a_value_model_regresses_on_its_own_returns():
    values = torch.tensor([0.2, 0.6], requires_grad=True)
    algorithm = AlgorithmSettings(name="value_model", lam=0.5)
    value_regression(forward(scored(1.0), values=values), algorithm).total.backward()
    np.testing.assert_allclose(values.grad, [0.2 - 0.8, 0.6 - 1], atol=1e-6)


@pytest.mark.parametrize(("per", "length"), [("token", 1), ("episode", 4)])
def test_adaptive_kl(per, length):
    given, expected = case("adaptive_kl")
    coefficient, episode = given["beta"], scored(0.0, length=4)
    for kl, after in zip(given["measured_kl"], expected["beta"], strict=True):
        episode.old_logprobs, episode.reference_logprobs = np.full(4, kl / length), np.zeros(4)
        algorithm = settings(
            kl_coef=coefficient, kl_target=given["target"], kl_target_per=per, kl_horizon=given["horizon"]
        )
        coefficient = adapted_kl_coef([episode] * given["batch_trajectories"], algorithm)
        assert coefficient == pytest.approx(after, abs=1e-12)


def test_overlong_shaping():
    given, expected = case("dapo_overlong")
    algorithm = settings(
        overlong_penalty=given["factor"], overlong_share=given["buffer"] / given["max_length"]
    )
    scores = [shaped_score(scored(0.0, length=n), algorithm, given["max_length"]) for n in given["length"]]
    assert scores == pytest.approx(expected["penalty"])


def test_a_group_is_mixed_by_its_rewards_and_not_by_failures_or_lengths():
    rewards = [(1.0, 0, 2), (1.0, 0, 9), (1.0, 1, 2), (None, 1, 2), (1.0, 2, 2), (0.0, 2, 2)]
    assert [group[0].group for group in mixed_groups([scored(*each) for each in rewards])] == [2]


@pytest.mark.parametrize("name", ["dpo", "dpo_smoothed"])
def test_dpo(name):
    given, expected = case(name)
    algorithm = AlgorithmSettings(name="dpo", beta=given["beta"], label_smoothing=given["label_smoothing"])

    def side(which, pair):
        episode = scored(0.0)
        episode.reference_logprobs = np.full(2, given[f"ref_{which}"][pair] / 2)
        return forward(episode, logprobs=torch.full([2], given[f"logp_{which}"][pair] / 2))

    losses = [
        pair_loss(side("chosen", pair), side("rejected", pair), algorithm).total.item() for pair in range(3)
    ]
    assert losses == pytest.approx(expected["pair_loss"], abs=1e-6)


@pytest.mark.parametrize("name", ["bradley_terry", "bradley_terry_margin"])
@pytest.mark.parametrize(("center_coef", "common_margin"), [(0.0, 0.0), (0.1, 0.25)])
def test_bradley_terry(name, center_coef, common_margin):
    given, expected = case(name)
    algorithm, losses = (
        AlgorithmSettings(name="reward_model", center_coef=center_coef, margin=common_margin),
        [],
    )
    for *scores, margin in zip(given["chosen"], given["rejected"], given["margin"], strict=True):
        sides = [forward(scored(0.0), score=torch.tensor([score])) for score in scores]
        sides[0].episodes[0].margin = margin - common_margin
        losses.append(bradley_terry(*sides, algorithm).total.item() - center_coef * sum(scores) ** 2)
    assert np.mean(losses) == pytest.approx(expected["loss"], abs=1e-6)


def test_a_sequence_is_masked_by_its_mean_ratio():
    algorithm = settings(correction="sequence_masked", correction_low=0.8, correction_high=1.25)
    old, pairs = torch.tensor([1.0, -1.0, 0.0, 0.5, 0.0, -0.5]), Segments([2, 2, 2], torch.device("cpu"))
    kept = mismatch_weights(old, torch.zeros(6), pairs, algorithm)
    np.testing.assert_allclose(kept, [np.e, 1 / np.e, 0, 0, 0, 0], rtol=1e-6)
    assert mismatch_weights(old, torch.zeros(6), pairs, settings(correction_cap=1.5))[0] == 1.5


def test_a_segments_sum_is_untouched_by_its_neighbours():
    segments = Segments([2, 0, 1, 3], torch.device("cpu"))
    sums = segments.sum(torch.tensor([1e30, 1e30, np.nan, 1e-8, 1e-8, 2e-8]))
    np.testing.assert_allclose(sums, [2e30, 0, np.nan, 4e-8], rtol=1e-6)
    assert segments.spread(torch.arange(4.0)).tolist() == [0, 0, 2, 3, 3, 3]


@pytest.mark.parametrize(
    "parts",
    [
        {"loss": "gspo", "correction": "sequence_truncated"},
        {"ratio_per": "turn", "correction": "sequence_masked", "correction_low": 0.9},
        {"ratio_per": "episode", "kl_coef": 0.1},
    ],
)
def test_an_episodes_loss_is_the_same_in_any_pass(parts):
    episodes, random = branching_episodes(), np.random.default_rng(0)
    logprobs = torch.tensor(random.normal(-3, 0.2, sum(e.action_count for e in episodes)), requires_grad=True)
    for index, episode in enumerate(episodes):
        old, episode.reference_logprobs = random.normal(-3, 0.2, (2, episode.action_count))
        episode.old_logprobs, episode.uncorrected = old if index % 3 else None, index % 4 == 1
    together = Forward(episodes, {"logprobs": logprobs})
    totals = [
        torch.cat([policy_loss(together.select(part), settings(**parts)).total for part in split])
        for split in ([episodes[::-1]], [[each] for each in episodes[::-1]])
    ]
    torch.testing.assert_close(*totals)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), logprobs) for each in totals))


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
    loss = policy_loss(
        forward(episode, logprobs=torch.tensor([-1.0])), settings(kl_coef=0.5, kl_estimator=estimator)
    )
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
    policy_loss(
        forward(episode, logprobs=logprobs), settings(kl_coef=0.1, correction="sequence_masked")
    ).total.backward()
    assert logprobs.grad.isfinite().all()


def test_episodes_without_advantage_are_skipped_but_stay_in_the_denominator():
    episodes = [scored(1.0), scored(0.0), scored(1.0, group=1), scored(1.0, group=1)]
    assign_advantages(episodes, settings(), 2)
    assert trained(episodes, settings()) == dict.fromkeys(episodes[:2], 1 / 8)
    for other_term in ({"kl_coef": 0.1}, {"kl_coef": 0.1, "kl_in": "advantage"}, {"entropy_coef": 0.1}):
        assert list(trained(episodes, settings(**other_term))) == episodes


def test_truncated_episodes_can_be_zeroed_or_masked():
    episodes = [scored(1.0), scored(3.0, finish="length")]
    assign_advantages(episodes, settings(advantage="rloo", truncated="zero"), 2)
    assert episodes[0].advantages[0] == 1
    masking = settings(advantage="rloo", truncated="mask")
    assign_advantages(episodes, masking, 2)
    assert episodes[0].advantages[0] == -2
    assert list(trained(episodes, masking)) == episodes[:1]
    assert trained(episodes[1:], masking) is None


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
