"""Each published method's formulas, against values that were worked out apart from the code."""

import asyncio
import math

import numpy as np
import pytest
import torch
from pytest import approx

from rlhf.algorithms.advantages import assign_advantages
from rlhf.algorithms.buffer import ReplayBuffer
from rlhf.algorithms.critics import critic_objective
from rlhf.algorithms.methods import alol, archer, averaging, dqo, gere, hl_gauss, macro_actions, recap
from rlhf.algorithms.methods.base import MethodContext, Step
from rlhf.algorithms.methods.branching import Branching, uncertain_places
from rlhf.algorithms.methods.degenerate import Degenerate
from rlhf.algorithms.methods.direct_advantage import DirectAdvantage
from rlhf.algorithms.methods.esrl import DropConfident, confidence
from rlhf.algorithms.methods.excerpts import line_ends
from rlhf.algorithms.methods.inspo import Inspo, chances
from rlhf.algorithms.methods.process_rewards import ProcessRewards, line_rewards
from rlhf.algorithms.methods.supervised import success_loss
from rlhf.algorithms.methods.text_mix import TextMix
from rlhf.algorithms.minibatches import policy_objective
from rlhf.algorithms.objective import Forward
from rlhf.algorithms.replay import TurnReplay
from rlhf.algorithms.shaping import shaped_score
from rlhf.episode import TURNS
from rlhf.errors import RunError
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.methods import ProcessSettings, ReweightSettings
from rlhf.recipe.models import CriticSettings
from rlhf.recipe.presets import PRESETS, merge
from tests.algorithms.test_algorithms import case
from tests.helpers import episode_of, reply_of

run = asyncio.run
TEXTS = ["", "\n", "ab", "c", " ", "d\ne", "fg"]  # by token


def preset(name, **changes):
    return AlgorithmSettings(name=name, **merge(PRESETS[name]["algorithm"], changes))


def tools_for(settings, read=None, **others):
    """`read` gives what a role would say of one episode."""

    async def read_all(role, episodes, output):
        return [np.array(read(role, each, output), np.float32) for each in episodes]

    return MethodContext(settings, 8, read_all, others.pop("reply_to", None), TEXTS.__getitem__, **others)


def step_of(settings):
    return Step(1, settings, np.random.default_rng(0), ReplayBuffer(settings))


def reply(token_ids, reward=None, group=0, logprob=-1.0, **annotations):
    episode = episode_of([2, 3], reply_of(token_ids, logprob=logprob), group, reward=reward)
    for name, values in annotations.items():
        setattr(episode, name, np.array(values, np.float32))
    return episode


def minimised(objective, output, *rows):
    """Its value and its gradient, where the model gives these outputs for its episodes in turn."""
    rows = [torch.tensor(row, dtype=torch.float32, requires_grad=True) for row in rows]
    forward = Forward([each for (each,) in objective.weights], {output: torch.cat(rows)})
    total = objective.loss(forward).total @ forward.constant(list(objective.weights.values()))
    return total.item(), torch.cat([each.flatten() for each in torch.autograd.grad(total, rows)]).tolist()


@pytest.mark.parametrize("name", ["macro_gae_mean", "macro_gae_mean_long_tail", "macro_gae_sum"])
def test_macro_actions(name):
    given, expected = case(name)
    settings = preset("ma_rlhf", macro_pooling=given["reward_pooling"])
    arrays = np.array(given["rewards"]), np.array(given["values"])
    advantages, returns = macro_actions.over_segments(*arrays, given["segment_lengths"], settings)
    assert advantages == approx(expected["token_advantages"])
    assert returns == approx(np.repeat(expected["macro_returns"], given["segment_lengths"]))


def test_macro_actions_end_with_their_turn_and_leave_the_last_token_alone():
    assert macro_actions.segment_lengths([4, 9], 3) == [3, 1, 3, 1, 1]
    assert macro_actions.segment_lengths([6], 5) == [5, 1]
    assert macro_actions.segment_lengths([1], 5) == [1]


def test_macro_actions_of_one_token_are_unwhitened_ppo_on_a_clipped_reward():
    ours, ppo = (reply([2, 3, 4], reward, values=[0.1, 0.7, 0.4]) for reward in (9.0, 2.5))
    assign_advantages([ours], preset("ma_rlhf", macro_tokens=1, kl_coef=0.0), 8)
    assign_advantages([ppo], preset("ppo", whiten=False, kl_coef=0.0), 8)
    assert ours.advantages == approx(ppo.advantages) and ours.returns == approx(ppo.returns)


def test_hl_gauss():
    edges = torch.tensor([0.0, 1, 2, 3])
    below = [(1 + math.erf((edge - 1.2) / 0.75 / math.sqrt(2))) / 2 for edge in range(4)]
    odds = np.diff(below) / (below[-1] - below[0])
    assert odds == approx([0.3629, 0.4932, 0.1439], abs=1e-4)
    logits = torch.tensor([[0.2, 0.3, 0.5]]).log()
    loss = hl_gauss.hl_gauss_loss(Forward([reply([2], returns=[1.2])], {"head": logits}), edges)
    assert loss.total.item() == approx(-odds @ np.log([0.2, 0.3, 0.5]))
    assert hl_gauss.expected_value(logits, edges).item() == approx(0.2 * 0.5 + 0.3 * 1.5 + 0.5 * 2.5)
    assert torch.equal(*hl_gauss.target_odds(torch.tensor([3.0, 50.0]), edges))


def test_hl_gauss_is_unbiased_at_the_ends_of_the_stated_range():
    edges, ends = (
        hl_gauss.bin_edges(CriticSettings(loss="hl_gauss", value_range=[0.0, 2.0])),
        [0.0, 0.77, 2.0],
    )
    found = hl_gauss.expected_value(hl_gauss.target_odds(torch.tensor(ends), edges).log(), edges)
    assert len(edges) == 102 and found.tolist() == approx(ends, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"delta": False}, [0, -0.3, 0, -0.4]),
        ({"clip": False}, [0.7, -0.4, 0.6, 0]),
        ({}, [0.3, -0.3, 0, 0]),
        ({"weight": 2.0}, [0.6, -0.6, 0, 0]),
    ],
)
def test_clip_and_delta(settings, expected):
    assert line_rewards(np.array([0.9, 0.2, 0.6, 0.1]), 0.5, ProcessSettings(**settings)) == approx(expected)


def test_padding_a_reply_earns_no_process_reward():
    sums = [line_rewards(np.array([0.2] + [0.9] * n), 0.5, ProcessSettings()).sum() for n in range(5)]
    assert sums == approx([0, -0.3, -0.3, -0.3, -0.3])


def test_lines_end_as_the_decoded_text_says():
    assert line_ends(np.array([2, 1, 4, 1, 5, 3, 0]), TEXTS.__getitem__) == [2, 5, 7]
    random = np.random.default_rng(0)
    for tokens in random.integers(len(TEXTS), size=(200, 6)):
        lines = [line for line in "".join(TEXTS[each] for each in tokens).split("\n") if line.strip()]
        assert len(line_ends(tokens, TEXTS.__getitem__)) == len(lines)


def test_process_rewards_land_on_each_lines_end_against_the_groups_mean():
    episodes = [reply([2, 1, 3, 1, 6], 1.0), reply([2, 0], 0.0), reply([2, 1, 3], 1.0)]
    for episode, scores in zip(episodes, ([0.0, 1.0, 1.0], [0.0], [0.5]), strict=True):
        episode.line_scores = scores
    ProcessRewards(tools_for(preset("process_ppo"))).after_scoring(episodes)
    assert episodes[0].shaping == approx([0, -0.5, 0, 0, 0]) and not episodes[1].shaping.any()
    assert episodes[2].reward is None and "1 'lines' for a reply of 2" in episodes[2].error
    episodes[0].values = np.zeros(5)
    assign_advantages(episodes[:1], preset("process_ppo", whiten=False, kl_coef=0.0, lam=1.0), 8)
    assert episodes[0].advantages == approx([0.5, 0.5, 1, 1, 1])


def test_oreal():
    log3 = math.log(3)  # whose sigmoid is 3/4
    right, wrong = reply([2, 3], 1.0, values=[log3, -3 * log3]), reply([2], 0.0, values=[-log3])
    others = [reply([3], 0.0, values=[0]), reply([4], 0.0, values=[0])]
    others += [reply([2], 1.0, group=1, values=[0]) for _ in range(2)]
    settings = preset("oreal", kl_coef=0.0, oreal={"min_weight": 0.0})
    assign_advantages([right, wrong, *others], settings, 8)
    assert [each.advantages for each in others] == [None] * 4
    # The leads are 2 and -2/3. The weights are 1/2 and 0 on the right reply, and 1/2 on the wrong one.
    _, gradient = minimised(policy_objective([right, wrong], settings, 8), "logprobs", [-1, -1], [-1])
    assert gradient == approx([-0.5 * 2 / 2, 0, 0.5 * 0.5 * 2 / 3])
    loss, _ = minimised(
        critic_objective([right, wrong], settings, CriticSettings()), "values", [0, 2 * log3], [log3]
    )
    assert loss == approx((-math.log(3 / 4) - math.log(1 / 4)) / 2)


def test_oreals_unsure_scorer_leaves_half_of_each_weight():
    episodes = [reply([2, 3], 1.0, values=[math.log(3), -9]), reply([2], 0.0, values=[0])]
    assign_advantages(episodes, settings := preset("oreal", kl_coef=0.0), 8)
    assert minimised(policy_objective(episodes, settings, 8), "logprobs", [-1, -1], [-1])[1] == approx(
        [-0.75, -0.5, 0.5]
    )


def test_t1_punishes_replies_that_are_cut_garbled_or_repetitive():
    looping, almost = reply([2, 3] * 13, 1.0), reply([2, 3] * 12 + [2], 1.0)  # a span 4 times, and 3
    cut, garbled = episode_of([2], reply_of([3], "length"), reward=1.0), reply([2], 1.0)
    garbled.messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "\ufffd"}]
    almost.messages = [{"role": "user", "content": "\ufffd"}, {"role": "assistant", "content": "a"}]
    calls = reply([2] * 20, 1.0)
    for _ in range(4):
        calls.add_turn(np.array([3], np.int32), reply_of([2] * 20))
    Degenerate(tools_for(preset("t1"))).after_scoring(episodes := [looping, almost, cut, garbled, calls])
    assert [each.reward for each in episodes] == [-1, 1, -1, -1, 1]


def test_inspos_weights_and_chances():
    method = Inspo(tools_for(settings := preset("inspo", inspo={"instructions": ["a", "b", "c"]})))
    a, b, c = method.state["population"]
    a["weight"], b["weight"] = 0.6, 0.4
    assert chances([a, b], 0.2) == approx([0.731, 0.269], abs=1e-3)
    run(method.learn_from([instructed(0, 1.0), instructed(2, 0.0), instructed(2, 0.5)], step_of(settings)))
    assert [each["weight"] for each in (a, b, c)] == approx([0.64, 0.4, 0.25])


def instructed(number, reward):
    episode = reply([2], reward)
    episode.notes = {"inspo": number, TURNS: [{"observation": "why", "action": f"scores {reward}"}]}
    return episode


def test_inspo_admits_the_best_rewrites_that_match_their_parent():
    scores, trials = {"a": 0.5, "worse": 0.4, "same": 0.5, "better": 0.6, "best": 0.7}, []

    async def write(requests, _):
        assert len(requests) == 6 and "scores 0.0" in requests[0]
        return ["worse", "same", "better", None, "best", " best\n"]

    async def play(tasks, guide, random):
        trials.append((*tasks, random.random()))
        return [reply([2], scores[guide.instruction])]

    settings = preset("inspo", inspo={"instructions": ["a", "b"], "evolve_every": 1, "max_population": 3})
    method = Inspo(tools_for(settings, tasks=range(50), write=write, play=play))
    run(method.learn_from([instructed(0, 0.5), instructed(1, 0.0)], step_of(settings)))
    assert [(e["id"], e["text"], e["weight"]) for e in method.state["population"]] == [
        (0, "a", 0.5),
        (2, "best", 0.5),
        (3, "better", 0.5),
    ]
    assert (len(trials), len(set(trials)), len(trials[0])) == (5, 1, 32 + 1)


def test_oreal_without_a_scorer_weighs_every_token_alike():
    episodes = [reply([2], 0.0), reply([2, 3], 1.0)]
    assign_advantages(episodes, settings := preset("oreal", advantage="oreal_unweighted", kl_coef=0.0), 8)
    assert minimised(policy_objective(episodes, settings, 8), "logprobs", [-1], [-1, -1])[1] == approx(
        [1, -1, -1]
    )


def archer_with_one_episode(read=None):
    """Of two turns, which earn 0.25 and 0.75."""
    episode = reply([4, 5], 1.0)
    episode.add_turn(np.array([2, 3, 4, 5, 6], np.int32), reply_of([2]))
    episode.turn_rewards = {0: 0.25}
    step = step_of(
        preset("archer", critic_updates=2, policy_updates=1, turns_per_update=8, gamma=0.5, whiten=False)
    )
    TurnReplay(step.buffer).before_advantages([episode], 1, step.random)

    async def reply_to(contexts, _):
        return [reply_of([0], logprob=-1.0) for _ in contexts]

    return archer.TurnCritic(tools_for(step.settings, read, reply_to=reply_to)), step


def test_archers_critic():
    method, step = archer_with_one_episode()
    (objective,), _ = run(method.critic_updates([], step))
    assert list(objective.weights.values()) == [1 / 8] * 8
    goes_on, ends = (next(e for (e,) in objective.weights if e.reward == each) for each in (0.25, 0.75))
    assert [each.token_ids.tolist() for each in goes_on.sequences] == [[2, 3, 0], [2, 3, 4, 5, 6, 2]]
    assert [each.token_ids.tolist() for each in ends.sequences] == [[2, 3, 4, 5, 6, 0], [2, 3, 4, 5, 6, 2]]
    before, after = torch.zeros(4, 8), torch.zeros(4, 8)
    before[0, 2:4], before[3, 6:] = torch.tensor([0.1, 0.2]), torch.tensor([1.0, 2.0])  # V(s), target V(s')
    after[0, 4:6], after[2, :2] = torch.tensor([0.4, 0.6]), torch.tensor([1.0, 1.0])  # target Q, Q(s, a)
    of_v = 0.3**2 + 0.4**2
    outputs = {"head": torch.cat([before[:2], before]), "head_after": torch.cat([after[:2], after])}
    losses = objective.loss(Forward([ends, goes_on], outputs)).total
    assert losses.tolist() == approx([of_v + 2 * 0.75**2, of_v + 0.25**2 + 0.25**2])
    assert archer.move_targets(torch.tensor([[1.0]] * 4 + [[0.0]] * 4)).flatten().tolist() == approx(
        [1] * 4 + [0.1] * 4
    )


def test_archers_policy():
    said = {"values": [0.2], "head_after": [[0.9, 0.7, 5, 5, 5, 5, 5, 5]]}
    method, step = archer_with_one_episode(lambda role, episode, output: said[output])
    ((objective,),) = run(method.policy_updates([], step))
    assert minimised(objective, "logprobs", *[[-1]] * 8)[1] == approx([-(0.7 - 0.2) / 8] * 8)
    assert archer.critic(None).head.to_value(torch.tensor([[0, 0, 0.4, 0.3, 0, 0, 0, 0]])) == approx(0.3)


def test_cure_branches_at_the_most_uncertain_words():
    texts = ["first", " ab", "", "c ", "de", "fg"]
    assert uncertain_places(np.array([9, 1, 8, 7, 3, 2]), texts, 2) == [4, 5]
    assert uncertain_places(np.array([9, 1]), ["first", "."], 2) == [0]

    async def branch(parent, kept):
        return kept

    def places(**settings):
        method = Branching(tools_for(preset("cure", branch=settings), lambda *_: [9, 8, 1, 7, 2, 0]))
        return run(method.before_scoring([reply([2, 1, 2, 1, 6, 1])], branch, np.random.default_rng(0)))[1:]

    assert places(candidates=1) == [4, 4, 4] and places(at="lines", count=2) == [2, 2, 4, 4]


def test_a_branch_is_as_overlong_as_its_whole_reply():
    whole, branch = reply([2] * 9, 1.0), reply([2] * 3, 1.0)
    branch.inherited = 6
    assert shaped_score(branch, preset("cure"), 10) == shaped_score(whole, preset("cure"), 10) == 0.5


@pytest.mark.parametrize(("count", "kept"), [(1, 1), (2, 1), (4, 2), (10, 7)])
def test_esrl_drops_the_most_confident(count, kept):
    assert confidence(np.array([1.0, 0.5])) == approx((math.e + math.sqrt(math.e) / 2) / 2)
    episodes = [reply([2], group=n) for n in reversed(range(count))]
    method = DropConfident(tools_for(preset("esrl"), lambda role, episode, _: [episode.group / 10]))
    assert run(method.before_scoring(episodes, None, None)) == episodes[-kept:]


def test_the_text_mix_is_a_weighted_token_mean():
    settings = preset("text_mix", text_mix={"path": "a"})
    method = TextMix(tools_for(settings, texts=[reply([2]), reply([2, 3, 4])]))
    (objective,) = run(method.extra_objectives(step_of(settings)))
    rows = [[-2.0] * each.action_count for (each,) in objective.weights]
    assert objective.is_written and minimised(objective, "logprobs", *rows) == (
        approx(0.1),
        approx([-0.05 / 4] * 4),
    )


def test_gere():
    # In one dimension, with a mean of 0 and a deviation of 1: below, within three times, and above.
    start, now = [[-1.5], [0.5], [0.0], [-0.5], [1.5]], [[-0.5], [1.25], [0.9], [-1.5], [3.0]]
    settings = preset("gere", text_mix={"path": "a"})
    tools = tools_for(
        settings, lambda role, *_: start if role == "reference" else now, texts=[reply([2] * 5)]
    )
    _, anchor = run(gere.Gere(tools).extra_objectives(step_of(settings)))
    loss, gradient = minimised(anchor, "hidden", now)
    assert loss == approx(0.05 * (0.5 + 0.25 + 0.5) / 3)
    assert gradient == approx(np.array([1, 1, 0, -1, 0]) * 0.05 / 3)
    assert minimised(anchor, "hidden", start)[0] == 0


def test_recap():
    assert recap.decline_and_unrest([7], False) == (1, 0)
    assert recap.decline_and_unrest([9, 3, 1], False) == approx((3, 0.5))
    assert recap.decline_and_unrest([3, 1], True) == approx((1 / 3, 0.5))
    assert recap.decline_and_unrest([1, 0], False)[0] == 10
    falling = 1 / (1 + math.exp(-2 / 5)) + 1 / (1 + math.exp(-0.5 / 5))
    weights = recap.objective_weights({"falling": [3, 1], "steady": [2, 2]}, ReweightSettings())
    assert weights == approx({"falling": falling, "steady": 2 - falling})

    settings = preset("recap", advantage="dr_grpo", reweight={"window": 1})
    method = recap.Reweighting(tools_for(settings, reward_weights={"falling": 2.0, "steady": 1.0}))
    method.state = {"falling": [3, 1], "steady": [2, 2]}
    episodes = [reply([2], 2.0), reply([2], 1.0)]
    episodes[0].components, episodes[1].components = {"falling": 1.0}, {"steady": 1.0}
    method.before_advantages(episodes, step_of(settings))
    assign_advantages(episodes, settings, 8)
    assert episodes[0].advantages == approx([(2 * falling - (2 - falling)) / 2])
    assert method.state == {"falling": [1, 1], "steady": [2, 1]}
    episodes[0].components = {"falling": -1.0}
    with pytest.raises(RunError, match="'falling' is not"):
        method.before_advantages(episodes, step_of(settings))


def test_adaptive_shares():
    assert averaging.layer_shares(averaging.starting_logits(0.2, 3), 0.2).tolist() == approx([0.2] * 3)
    shares = averaging.layer_shares(torch.tensor([0.0, math.log(9)]), 0.2)
    assert shares.tolist() == approx([0.4 * 0.7 / 1.8, 0.4 * 1.1 / 1.8])
    assert averaging.unevenness(shares, 0.2).item() == approx(1e-4 * 0.16 / 1.8, rel=1e-4)


@pytest.mark.parametrize(
    ("per", "weights"), [("episode", [math.exp(0.5)] * 2), ("token", [1.9, math.exp(-0.5)]), ("none", [1, 1])]
)
def test_a_lol(per, weights):
    method = alol.LeftoverLunch(tools_for(preset("alol", importance_per=per), lambda *_: [0.25]))
    rows = [[reply([2, 3], reward, reference_logprobs=[-2, -1])] for reward in (1.0, 0.25, 0.0, 0.5)]
    selected = run(method.select(rows))
    assert method.odds(selected) == approx([0.75, 0.25])
    (objective,), _ = run(method.objectives(selected[0]))
    assert minimised(objective, "logprobs", [-1, -1.5])[1] == approx(-0.75 * np.array(weights))


def test_dqo():
    said = {"logprobs": [-1.0, -2.0], "values": [0.2, 0.6]}
    method = dqo.DirectQ(
        tools_for(preset("dqo", beta=0.1, lam=0.5), lambda role, episode, output: said[output])
    )
    episode = reply([2, 3], 1.0, logprob=-1.75, reference_logprobs=[-2, -1])
    (of_policy,), (of_critic,) = run(method.objectives([episode]))
    # k is 0.1 and -0.1, so Y is -0.1 + 0.3 + 0.55 and 1.1.
    errors, weight = np.array([0.2 - 0.75, 0.6 - 1.1]), math.exp(0.5)
    loss = approx(weight * np.mean(errors**2))
    assert minimised(of_critic, "values", said["values"]) == (loss, approx(weight * errors))
    assert minimised(of_policy, "logprobs", said["logprobs"]) == (loss, approx(0.1 * weight * errors))


def test_direct_advantage():
    def logits(role, episode, output):
        return [[{2: math.log(3), 3: -math.log(3)}[episode.action_ids[0]]]] * episode.action_count

    method = DirectAdvantage(tools_for(preset("direct_advantage", beta=0.5), logits))
    rows = [[reply([2, 1, 6], 1.0)], [reply([3, 1, 6], 1.0)], [reply([2, 1, 3], 0.0)]]
    first, second = run(method.select(rows))  # the third reply's last line has no rival
    assert [each.advantages[0] for each in first] == approx([1 / 6, -1 / 3, 1 / 6])
    assert [(e.sequences[0].token_ids.tolist(), e.action_count, e.advantages[0]) for e in second] == [
        ([2, 3, 2, 1, 6], 1, 0.5),
        ([2, 3, 2, 1, 3], 1, -0.5),
    ]
    for line in second:
        line.reference_logprobs = np.array([-1.0], np.float32)
    (objective,), _ = run(method.objectives(second))
    assert minimised(objective, "logprobs", [-0.5], [-1.0])[0] == approx((0.5**2 / 2 + 1 / 2) / 2)


def test_the_success_model():
    loss = success_loss(Forward([reply([2, 3], 1.0)], {"head": torch.tensor([[0.0], [math.log(3)]])}))
    assert loss.total.item() == approx(-math.log(1 / 2) - math.log(3 / 4))


def test_the_methods_own_keys():
    episodes = [reply([2], 0.3), reply([2], 0.1)]
    assign_advantages(
        episodes, preset("oreal", advantage="oreal_unweighted", correct_above=0.2, negative_weight=0.25), 8
    )
    assert [each.advantages[0] for each in episodes] == [4, -1]
    assert shaped_score(reply([2], -9.0), preset("grpo", reward_clip=2.0), 8) == -2
    lone = Forward([reply([2], advantages=[1], reference_logprobs=[-9])], {"logprobs": torch.tensor([-1.0])})
    assert alol.alol_loss(lone, preset("alol", importance_clip=0.25)).total == 1.25
    picky = DirectAdvantage(tools_for(preset("direct_advantage", min_spread=0.5), lambda *_: [[0]]))
    assert [len(run(picky.select([[reply([2], 0.0)], [reply([3], best)]]))) for best in (0.4, 0.5)] == [0, 1]
