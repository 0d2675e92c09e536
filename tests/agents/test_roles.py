"""Roles, untrained calls and what an agent knows of its episode."""

import json
from pathlib import Path

import numpy as np
import pytest

from rlhf.algorithms.advantages import assign_advantages
from rlhf.algorithms.filters import mixed_groups
from rlhf.episode import Episode
from rlhf.errors import InputError
from rlhf.recipe.agent import AgentSettings
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.loading import load_recipe
from rlhf.rewards.blame import Floors
from tests.agents.test_agents import Script, play
from tests.helpers import episodes_of, reply_of, train

NIM = Path(__file__).parents[2] / "recipes/self_play/nim.yaml"
CODE = """
import json, pathlib

async def mixed(task, policy):
    first = await policy.chat(task.messages)
    critic = await policy.chat([{"role": "user", "content": "judge"}], train=False)
    await policy.chat([*task.messages, first.message, {"role": "user", "content": critic.content}])
    policy.reward(2, first)
    return 0.5

async def duel(task, policy, roles):
    a, b = [await policy.chat(task.messages, role=name if roles else None) for name in "ab"]
    policy.reward(won := 1 if a.content > b.content else -1, a)
    policy.reward(-won, b)

async def knowing(task, policy):
    with pathlib.Path(__file__).with_name("seen.jsonl").open("a") as file:
        print(json.dumps([policy.step, policy.sample, policy.is_evaluation]), file=file)
    return len((await policy.chat(task.messages)).content)
"""


def game(sample, first_wins):
    episode = Episode("nim", 0, sample, reward=0.0, turn_roles={0: "first", 1: "second", 2: "first"})
    for turn in range(3):
        episode.add_turn(np.array([turn], np.int32), reply_of([5] * (turn + 1)))
    episode.turn_rewards = {2: 2.0 * first_wins - 1, 1: 1 - 2.0 * first_wins}
    episode.values = np.zeros(6, np.float32)
    return episode


def settings_of(recipe, algorithm) -> AlgorithmSettings:
    return load_recipe(recipe, [f"algorithm={algorithm}"]).algorithm


def test_a_zero_sum_game_has_a_gradient_only_with_roles(recipe, tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    for name in ("with_roles", "without_roles"):
        agent = f"agent={{function: '{tmp_path}/code.py:duel', options: {{roles: {name == 'with_roles'}}}}}"
        (line,) = train(
            recipe, agent, "rewards=[]", "eval=null", "train.steps=1", f"output_dir={tmp_path / name}"
        )
        assert line["reward/mean"] == 0 and (line.get("policy/grad_norm", 0) > 0) == (name == "with_roles")


def test_a_role_gains_nothing_from_a_repaired_reply():
    lucky, *others = episodes = [game(n, n == 0) for n in range(3)]
    lucky.counts = {"repaired": 1, "repaired/first": 1}
    Floors().apply(episodes)
    assert lucky.rewards_by_role == {"first": -1, "second": -1} and others[0].reward_of("second") == 1


def test_each_role_is_compared_with_itself(recipe):
    episodes = [game(n, n == 0) for n in range(4)]
    assert mixed_groups(episodes) == [episodes] and mixed_groups(episodes[1:]) == []
    assign_advantages(episodes, settings_of(recipe, "dr_grpo"), 99)
    signs = np.array([1, -1, -1, 1, 1, 1])
    np.testing.assert_allclose([each.advantages for each in episodes], [1.5 * signs, *[-0.5 * signs] * 3])
    for episode, lead in zip(episodes, (1, -1, -1, -1), strict=True):
        episode.values = (lead * signs).astype(np.float32)  # a perfect critic leaves no advantage
    assign_advantages(episodes, settings_of(recipe, "{name: ppo, kl_coef: 0, whiten: false}"), 99)
    np.testing.assert_allclose([episodes[0].returns, episodes[0].advantages], [signs, 0 * signs], atol=1e-6)
    with pytest.raises(InputError, match="can have no roles"):
        assign_advantages(episodes, settings_of(recipe, "{name: grpo, replay: groups}"), 99)


def test_a_tiny_model_learns_nim_from_itself_and_beats_a_random_player(tmp_path, model_folder):
    """It cannot read the rules. A random player in its place would win 0.56 of the games."""
    tiny = (
        f"model={{path: {model_folder()}, lora: null}}",
        "agent.options={rules: ''}",
        "train.learning_rate=1e-2",
    )
    wider = "algorithm.entropy_coef=0.3", "rollout.samples_per_prompt=32", "train.steps=30"
    lines = train(NIM, *tiny, *wider, f"output_dir={tmp_path / 'run'}", "tracking.wandb=disabled")
    games = [each for each in episodes_of(tmp_path / "recipe", 30) if len(each["turn_roles"]) > 1]
    assert len(games) > 120 and {each["reward"] for each in games} == {0}
    assert lines[0]["eval/random_player/reward"] < 0.1 and lines[-1]["eval/random_player/reward"] > 0.85


@pytest.mark.parametrize("remote", [False, True])
def test_an_untrained_call_leaves_no_action_and_any_turn_can_be_rewarded(tmp_path, remote):
    (tmp_path / "code.py").write_text(CODE)
    script = Script("a", "bad", "c")
    (episode,) = play(AgentSettings(function=f"{tmp_path}/code.py:mixed"), script, remote=remote)
    assert script.tokenizer.decode(episode.action_ids) == "a<end>c<end>" and len(episode.sequences) == 1
    assert (episode.turn_rewards, episode.reward) == ({0: 2}, 2.5)


def test_an_agent_knows_its_step_its_sample_and_an_evaluation(recipe, tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    train(recipe, f"agent.function={tmp_path}/code.py:knowing", "train.steps=2")
    seen = {tuple(json.loads(line)) for line in (tmp_path / "seen.jsonl").read_text().splitlines()}
    training = {(step, sample, False) for step in (0, 1) for sample in range(4)}
    assert seen == training | {(step, sample, True) for step in (0, 2) for sample in range(2)}
