"""Generation beside learning: what may start, what a step takes, and what it records."""

import asyncio
import json
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlhf.algorithms.losses import policy_loss
from rlhf.algorithms.objective import Forward
from rlhf.algorithms.window import StalenessWindow
from rlhf.checkpoint.checkpoints import Position
from rlhf.cluster.colocation import ColocationScheduler
from rlhf.episode import Episode
from rlhf.errors import Interrupted
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Request, Sampling
from rlhf.learning.learner import Learner
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.loading import load_recipe
from rlhf.training.curriculum import Curriculum
from rlhf.training.stream import Stream
from tests.helpers import (
    buckets_of,
    episode_of,
    episodes_of,
    logprobs_of,
    make_engine,
    make_learner,
    perturb,
    refusal,
    reply_of,
    train,
)

STALE = "rollout.max_staleness=2"


def groups_of(recipe, step):
    return sorted({episode["group"] for episode in episodes_of(recipe, step)})


@pytest.mark.parametrize("seed", range(40))
def test_in_any_order_of_finishing_each_group_is_used_once_and_in_time(seed):
    random = np.random.default_rng(seed)
    size, staleness, steps = int(random.integers(1, 5)), int(random.integers(4)), 12
    window, started, running, used, rejected = StalenessWindow(size, staleness), [], [], [], []
    for step in range(1, steps + 1):
        while True:
            for _ in range(window.room(steps - step + 1)):
                running.append(len(started))
                window.start(len(started), step)
                started.append(step)
            assert len(started) - len(rejected) <= (step + staleness) * size
            if (taken := window.take(step)) is not None:
                break
            # The youngest tend to finish first, which is the hard case.
            group = running.pop(-min(int(random.geometric(0.5)), len(running)))
            if seed % 2 and random.random() < 0.3:
                window.remove(group)
                rejected.append(group)
            else:
                window.finish(group)
        assert len(taken) == size and all(step - started[group] <= staleness for group in taken)
        used += taken
    assert sorted(used + rejected) == list(range(len(started)))


def test_a_step_waits_for_a_slow_group_only_when_it_is_due():
    window = StalenessWindow(2, staleness=1)
    for group in range(4):
        window.start(group, 1)
    for group in (1, 2):
        window.finish(group)
    assert window.take(1) == [1, 2]
    for group in (4, 5):
        window.start(group, 2)
    for group in (3, 4, 5):
        window.finish(group)
    assert window.take(2) is None
    window.finish(0)
    assert window.take(2) == [0, 3] and window.groups == [4, 5]


@pytest.mark.parametrize(("architecture", "lora"), [("llama", True), ("llama", False), ("mamba", True)])
def test_each_token_names_the_weights_that_sampled_it(model_folder, architecture, lora):
    learners = [make_learner(model_folder(architecture), lora) for _ in "ab"]
    perturb(learners[1], seed=1, scale=0.05)
    generator, prompt = Generator(make_engine(model_folder(architecture), lora)), np.arange(9, dtype=np.int32)

    async def interrupted():
        for version, learner in enumerate(learners):
            for bucket in buckets_of(learner, version, max_bytes=1000):
                await generator.load_weights(bucket)
                await asyncio.sleep(0)  # no token may come from half of each
            generator.submit({} if version else {0: Request(prompt, Sampling(12), seed=0)})
            for _ in range(4):
                await asyncio.sleep(0)
        return (await generator.collect())[0]

    reply = asyncio.run(interrupted())
    before, after = (logprobs_of(each, [episode_of(prompt, reply)])[0] for each in learners)
    assert {*reply.versions} == {0, 1} and np.abs(before - after).max() > 0.05
    np.testing.assert_allclose(reply.logprobs, np.where(reply.versions == 0, before, after), atol=2e-4)


def test_stale_tokens_are_weighed_once_and_clipped_around_the_present_policy():
    episode = episode_of([1], reply_of([2, 3], logprob=np.log(0.2)))
    episode.advantages = np.ones(2, np.float32)
    logprobs = torch.tensor([0.3, 0.8]).log().requires_grad_()
    policy_loss(Forward([episode], {"logprobs": logprobs}), AlgorithmSettings(name="grpo")).total.backward()
    assert logprobs.grad.tolist() == pytest.approx([-1.5, -2.0])  # 0.3 / 0.2, and the cap


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_streaming_learns_and_uses_every_prompt_once(recipe, algorithm):
    size = 3 if algorithm == "grpo" else 6
    settings = f"algorithm={algorithm}", f"rollout.prompts_per_step={size}", "train.checkpoint_every=0"
    first, *lines = train(recipe, STALE, "train.steps=25", "eval.every=0", *settings)
    assert lines[-1]["eval/test/reward"] > first["eval/test/reward"] + 0.2
    assert sorted(g for step in range(1, 26) for g in groups_of(recipe, step)) == list(range(25 * size))
    assert max(line["rollout/max_staleness"] for line in lines) == 2
    assert max(line["policy/logprob_gap"] for line in lines) < 1e-4 < lines[2]["policy/stale_gap"]


SLOW_AGENT = """
import asyncio, pathlib

async def play(task, policy):
    await policy.chat(task.messages)
    second_step = pathlib.Path(__file__).parent / "run/episodes/step-000002.jsonl"
    while task.row["level"] == 0 and not second_step.exists():
        await asyncio.sleep(0.01)
    await policy.chat([*task.messages, {"role": "user", "content": "again"}])
"""


def test_steps_pass_a_slow_episode_by_and_then_train_on_it(recipe):
    recipe.with_name("slow.py").write_text(SLOW_AGENT)
    train(recipe, STALE, f"agent.function={recipe.parent}/slow.py:play", "data.shuffle=false", "eval.every=0")
    slow = [episode for episode in episodes_of(recipe, 3) if episode["group"] == 0]
    assert [[sequence["versions"][-1] for sequence in each["sequences"]] for each in slow] == [[0, 2]] * 4
    assert all(each["advantage"] is not None for each in slow)


def test_a_resume_plays_the_prompts_that_were_in_flight(recipe, monkeypatch):
    update, calls = Learner.update, []

    def signalled(*arguments, **options):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return update(*arguments, **options)

    monkeypatch.setattr(Learner, "update", signalled)
    with pytest.raises(Interrupted):
        train(recipe, STALE, "train.steps=7")
    state = json.loads((recipe.parent / "run/checkpoints/step-000003/state.json").read_text())
    assert state["progress"]["position"] == {"rows_used": 15, "in_flight": list(range(9, 15))}
    train(recipe, STALE, "train.steps=4")  # fewer than it has started
    train(recipe, STALE, "train.steps=7")
    assert sorted(group for step in range(1, 8) for group in groups_of(recipe, step)) == list(range(21))


def test_a_group_that_is_filtered_out_makes_room_for_another(recipe):
    recipe.with_name("reward.py").write_text(
        "def score(episode): return episode.sample * (episode.group % 2)"
    )
    lines = train(recipe, STALE, "algorithm.dynamic_sampling=true")[1:]
    seen = [groups_of(recipe, step) for step in range(1, 5)]
    assert sorted(group for each in seen for group in each) == list(range(24))
    assert [sum(group % 2 for group in each) for each in seen] == [3] * 4
    assert [line["rollout/prompts"] for line in lines] == list(map(len, seen))


def test_filtered_groups_do_not_stop_a_step_that_only_waits_for_a_slow_one():
    async def for_training(workload, prompts, step, greedy):
        (group,) = prompts
        await asyncio.sleep(0.2 if group == 0 else 0)
        rewards = [0, 0] if 4 < group < 15 else [0, 1]
        return [Episode("task", group, sample, reward=reward) for sample, reward in enumerate(rewards)]

    async def run():
        rollouts = SimpleNamespace(for_training=for_training, scored_together=lambda groups, _: zip(groups))
        curriculum = Curriculum(None, 2, None)
        curriculum.prompt = id
        algorithm = AlgorithmSettings(name="grpo", dynamic_sampling=True, sampling_rounds=2)
        stream = Stream(rollouts, curriculum, StalenessWindow(2, 1), algorithm, Position(), steps=3)
        return [{each.group for each in (await stream.collect(step)).kept} for step in (1, 2)]

    assert asyncio.run(run()) == [{1, 2}, {0, 3}]


def test_a_cancelled_call_keeps_its_place_in_the_ranks_order():
    async def run():
        scheduler, order = ColocationScheduler(), []

        async def call(name, seconds):
            await asyncio.sleep(seconds)
            order.append(name)

        first = asyncio.create_task(scheduler.call_learners([call("score", 0.05)]))
        await asyncio.sleep(0.01)
        first.cancel()
        await scheduler.call_learners([call("save", 0)])
        return order

    assert asyncio.run(run()) == ["score", "save"]


def test_a_reward_model_scores_groups_while_others_are_generated(recipe, offline, monkeypatch):
    judged, judge = [], Stream._filter_groups
    monkeypatch.setattr(
        Stream, "_filter_groups", lambda self, task: judged.append(task.result()) or judge(self, task)
    )
    settings = STALE, f"rewards=[{{model: {offline('reward_model')}}}]", "rollout.prompts_per_step=4"
    assert train(recipe, *settings)[-1]["reward/unscored"] == 0
    assert [len(each) for each in judged] == [8] * 8


def test_without_staleness_scoring_overlaps_generation(recipe):
    recipe.with_name("reward.py").write_text(
        "import pathlib\n"
        "def score(response, level):\n"
        "    if level < 7:\n"
        "        pathlib.Path(__file__).with_name('scored').touch()\n"
        "    return len(response)\n"
    )
    recipe.with_name("slow.py").write_text(SLOW_AGENT.replace("run/episodes/step-000002.jsonl", "scored"))
    agent = f"agent={{function: '{recipe.parent}/slow.py:play', timeout_seconds: 20}}"
    line = train(recipe, agent, "data.shuffle=false", "eval.every=0", "train.steps=1")[-1]
    assert line["rollout/timed_out_share"] == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.one_copy=true", "cannot sample while it learns"),
        ("algorithm.correction=none", "needs importance correction"),
        ("algorithm=sft", "samples nothing to learn from"),
    ],
)
def test_what_cannot_stream_is_refused(recipe, override, message):
    assert message in refusal(recipe, STALE, override)


def test_loop_keeps_one_copy_only_without_staleness(recipe):
    assert not load_recipe(recipe, ["algorithm=loop", STALE]).rollout.one_copy
