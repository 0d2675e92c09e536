"""The buffer, and the rules that draw on it."""

import asyncio

import numpy as np
import pytest

from rlhf.algorithms.buffer import Entry, ReplayBuffer
from rlhf.algorithms.methods.covariance import clip_by_covariance
from rlhf.algorithms.replay import Imitate
from rlhf.algorithms.schedules import at_step
from rlhf.algorithms.shaping import shaped_score
from rlhf.algorithms.window import StalenessWindow
from rlhf.checkpoint.checkpoints import Position
from rlhf.cluster.local import LocalGroup
from rlhf.errors import RunError
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.presets import PRESETS
from rlhf.recipe.train import TrainSettings
from rlhf.training.curriculum import Curriculum
from rlhf.training.online import OnlineStage
from rlhf.training.remote_role import RemoteRole
from rlhf.training.stream import Stream
from tests.helpers import (
    assert_same_run,
    episode_of,
    episodes_of,
    logprobs_of,
    make_learner,
    refusal,
    reply_of,
    train,
)

RANDOM = np.random.default_rng


def preset(name, **changes):
    return AlgorithmSettings(name=name, **PRESETS[name]["algorithm"] | changes)


def attempt(reward, group=0, sample=0, task="task", length=3, **counts):
    episode = episode_of(
        [5, 6], reply_of(RANDOM([group, sample]).integers(40, size=length)), group, sample, reward
    )
    episode.task, episode.counts = task, counts
    return episode


def stage_of(learner, algorithm):
    roles = {"policy": RemoteRole(LocalGroup(learner), learner.roles["policy"].spec)}
    stream = Stream(None, Curriculum(None, 1, None), StalenessWindow(1, 0), algorithm, Position(), steps=1)
    return OnlineStage(stream, roles, algorithm, None, TrainSettings(), 8, 0)


def learn(stage, step, rewards, **fields):
    """One group, as the present policy would have sampled it."""
    episodes = [attempt(reward, step, sample, **fields) for sample, reward in enumerate(rewards)]
    for episode, logprobs in zip(
        episodes, asyncio.run(stage.roles["policy"].read(episodes, "logprobs")), strict=True
    ):
        episode.sequences[0].logprobs[2:] = logprobs
        episode.sequences[0].versions[2:] = step - 1
    return asyncio.run(stage.learn(episodes, step)), episodes


def test_the_buffer_is_bounded_in_tokens_per_task_and_in_age():
    buffer = ReplayBuffer(preset("arpo", replay_tokens=22, replay_per_task=2, replay_age=3))
    for step, task in enumerate("abaacd", 1):
        buffer.add([Entry([attempt(1, task=task)], step, 1.0), Entry([attempt(1, length=30)], step, 1.0)])
        assert step != 4 or [entry.step for entry in buffer.entries] == [2, 3, 4]
    assert [entry.step for entry in buffer.entries] == [3, 4, 5, 6]
    buffer.expire(8)
    assert [entry.step for entry in buffer.entries] == [5, 6]


@pytest.mark.parametrize(("prioritised", "share"), [(False, 0.5), (True, 0.9)])
def test_draws_are_uniform_or_by_priority(prioritised, share):
    buffer, random = ReplayBuffer(preset("arpo", replay_prioritised=prioritised)), RANDOM(0)
    entries = [Entry([attempt(0)], 1, 1.0), Entry([attempt(1)], 1, 9.0)]
    drawn = [buffer.draw(entries, 1, random)[0][0].reward for _ in range(1000)]
    assert np.mean(drawn) == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize("advantage", ["grpo", "rloo", "dr_grpo", "reinforce_pp_baseline"])
def test_a_remembered_success_gives_an_all_failed_group_a_gradient(model_folder, tmp_path, advantage):
    learner = make_learner(model_folder(), learning_rate=0.01, adam_beta1=0.0)
    stage = stage_of(learner, preset("arpo", advantage=advantage))
    assert learn(stage, 1, [0, 0, 0])[0]["policy/grad_norm"] == 0
    success = learn(stage, 2, [0, 1, 0])[1][1]
    stage.save(tmp_path)
    stage = stage_of(learner, stage.algorithm)
    stage.load(tmp_path, ())
    assert learn(stage, 3, [0, 0, 0], task="another")[0]["policy/grad_norm"] == 0

    (before,), (metrics, _) = logprobs_of(learner, [success]), learn(stage, 4, [0, 0, 0])
    assert metrics["policy/grad_norm"] > 0 and logprobs_of(learner, [success])[0].sum() > before.sum()
    assert metrics["policy/correction_weight"] == pytest.approx(1)
    assert (metrics["replay/episodes"], metrics["train/episodes"]) == (1, 3)
    assert metrics["policy/logprob_gap"] < 1e-5


def test_replayed_groups_are_weighed_against_their_sampler_until_they_expire(model_folder):
    stage = stage_of(
        make_learner(model_folder(), learning_rate=0.02), preset("rloo", replay="groups", replay_age=1)
    )
    first, second, third = (learn(stage, step, [step == 1, 0])[0] for step in (1, 2, 3))
    assert [each["replay/episodes"] for each in (first, second, third)] == [0, 2, 0]
    assert abs(second["policy/correction_weight"] - 1) > 0.01 and second["policy/logprob_gap"] < 1e-5


def test_spear_shapes_scores_and_arpo_punishes_what_cannot_be_parsed():
    episode = attempt(1.0, tool_turns=3, malformed=2)
    scores = [shaped_score(episode, at_step(preset("spear"), step), 8) for step in (0, 100, 300)]
    assert scores == pytest.approx([1.3, 1.15, 1.0]) and at_step(
        preset("spear"), 100
    ).replay_weight == pytest.approx(0.5)
    assert shaped_score(attempt(0, tool_turns=30), preset("spear"), 8) == 1
    assert shaped_score(episode, preset("arpo"), 8) == 0.5


def test_imitation_waits_for_a_full_buffer_and_judges_by_the_median_group():
    rule = Imitate(ReplayBuffer(preset("spear", replay_episodes=1)))

    def step(number, rewards, tool_turns=1):
        group = [attempt(reward, number, n, tool_turns=tool_turns) for n, reward in enumerate(rewards)]
        for episode in group:
            episode.advantages = np.full(3, episode.reward - np.mean(rewards))
        return rule.after_advantages(group, lambda each: each.reward, number, RANDOM(0))

    assert (
        step(1, [0.2, 0]) == step(2, [1, 0], tool_turns=0) == step(3, [0.4, 0.4]) == step(4, [1, 0.6]) == []
    )
    assert len(rule.buffer.entries) == 2  # of which the first no longer beats the median
    (episode,) = step(5, [1, 0])
    assert episode.advantages.tolist() == [0.5] * 3 and rule.buffer.entries == []


def test_imitation_is_a_second_loss_against_the_stored_logprobs(model_folder, tmp_path):
    learner = make_learner(model_folder(), learning_rate=0.05)
    stage = stage_of(learner, preset("spear", replay_episodes=1, ramp_steps=1, covariance_clip=0.0))
    first, (success, _) = learn(stage, 1, [1, 0], tool_turns=1)
    stage.save(tmp_path)
    stage.load(tmp_path, ())
    assert np.array_equal(stage.replay.buffer.entries[0].episodes[0].old_logprobs, success.old_logprobs)
    second, _ = learn(stage, 2, [1, 0], tool_turns=1)
    assert "replay/loss" not in first and second["replay/loss"] < 0 and second["replay/episodes"] == 1


def test_covariance_clipping_takes_only_unclipped_tokens_in_its_band():
    def zeroed(share):
        episodes = [attempt(0, length=4), attempt(0, length=4)]
        episodes[0].advantages, episodes[0].old_logprobs = np.full(4, 1.0), np.array([3, 3, 0.5, 50])
        episodes[1].advantages, episodes[1].old_logprobs = np.full(4, -1.0), np.array([-3, -3, -0.5, -50])
        present = [episodes[0].old_logprobs + np.array([0, 1, 0, 0]), episodes[1].old_logprobs]
        clip_by_covariance(episodes, present, preset("spear", covariance_clip=share), RANDOM(0))
        return set(np.flatnonzero(np.concatenate([each.advantages for each in episodes]) == 0))

    assert zeroed(1.0) == {0, 4, 5} and len(zeroed(0.02)) == 1 and zeroed(0.02) < {0, 4, 5}


SPARSE = "def score(response, level):\n    return float(level % 2 and response[:1].isdigit())\n"


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm=arpo"],
        ["algorithm={name: rloo, replay: groups, replay_prioritised: true, replay_share: 1}"],
    ],
    ids=["arpo", "groups"],
)
def test_a_run_resumes_with_its_buffer_and_its_selection(recipe, tmp_path, settings):
    recipe.with_name("reward.py").write_text(SPARSE)
    settings = [*settings, "rollout.max_new_tokens=2", "eval=null", "train.learning_rate=1e-3"]
    lines = train(recipe, *settings, "train.steps=6", f"output_dir={tmp_path}/unbroken")
    assert sum(line["replay/episodes"] for line in lines[2:]) > 0
    train(recipe, *settings, "train.steps=2")
    train(recipe, *settings, "train.steps=6")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    if "algorithm=arpo" in settings:
        tasks = {each["messages"][0]["content"][8] for step in (1, 6) for each in episodes_of(recipe, step)}
        assert tasks == {"1", "3", "5"} and lines[-1]["rollout/selected_tasks"] == 3


def test_selection_that_leaves_no_task_says_so(recipe):
    recipe.with_name("reward.py").write_text("def score(response):\n    return 0\n")
    with pytest.raises(RunError, match="solved none of 7 tasks in 2 tries"):
        train(recipe, "algorithm={name: arpo, select_tasks: 2}", "eval=null")


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("{name: ppo, replay: groups}", "replay needs an advantage"),
        ("{name: dapo, replay: rescue}", "discards the groups"),
        ("{name: grpo, replay_age: 3}", "no effect"),
        ("{name: gspo, ratio_per: turn}", "no effect"),
    ],
)
def test_parts_that_cannot_work_together_are_refused(recipe, algorithm, message):
    assert message in refusal(recipe, f"algorithm={algorithm}")
