"""What users' code may do to the process, and what a failure in it is worth."""

import json
import textwrap

import pytest
import torch

from rlhf.cli import main
from rlhf.episode import AGENT
from rlhf.errors import RunError
from rlhf.rewards.blame import Floors
from rlhf.torch_state import current_state, with_state
from rlhf.tracking.metrics import evaluation_metrics
from tests.helpers import assert_same_run, episode_of, episodes_of, reply_of, train
from tests.scoring import load, reward, rewards_of, score

MEDDLING = """
import torch
def meddle():
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    torch.set_autocast_enabled("cpu", True)
"""
DIGITS = "sum(map(str.isdigit, response)) / max(len(response), 1)"
GAME = ("data=seeds:0..3", "rewards=[]", "eval=null", "train.steps=1")


def game(recipe, source, *settings):
    recipe.with_name("game.py").write_text(textwrap.dedent(source))
    return train(recipe, f"agent.environment={recipe.with_name('game.py')}:Game", *GAME, *settings)


@pytest.mark.parametrize("when", ["meddle()\ndef score(response):", "def score(response):\n    meddle()"])
def test_a_rewards_torch_state_is_its_own(recipe, tmp_path, when):
    before = current_state()
    train(recipe, f"output_dir={tmp_path}/clean", "train.steps=2")
    body = f"\n    assert not torch.is_grad_enabled()\n    return {DIGITS}"
    recipe.with_name("reward.py").write_text(MEDDLING + when + body)
    train(recipe, "train.steps=2")
    assert_same_run(tmp_path / "run", tmp_path / "clean")
    assert current_state() == before


def test_neither_an_agent_nor_the_calling_program_stops_the_learner(recipe):
    agent = "async def play(task, policy):\n    meddle()\n"
    agent += "    return len((await policy.chat(task.messages)).content)"
    recipe.with_name("agent.py").write_text(MEDDLING + agent)
    with with_state({}), torch.no_grad():
        (line,) = train(
            recipe, f"agent.function={recipe.with_name('agent.py')}:play", "eval=null", "train.steps=1"
        )
    assert line["policy/grad_norm"] > 0 and line["policy/logprob_gap"] < 1e-4


def test_a_gradient_of_0_beside_advantages_trips_a_guard(recipe):
    recipe.with_name("mine.py").write_text("def loss(new, *_): return 0 * new")
    with pytest.raises(RunError, match="step 3: the policy's gradient is 0"):
        train(recipe, f"algorithm.loss={recipe.with_name('mine.py')}:loss", "guards.stop_on=[gradient]")


def test_each_episode_has_its_own_options(recipe):
    source = """
        class Game:
            def __init__(self, deck): self.deck = deck
            def reset(self): return "go"
            def step(self, action): return "", self.deck.pop(), True
    """
    for steps in (1, 2):
        lines = game(recipe, source, "agent.options={deck: [0, 1, 2]}", f"train.steps={steps}")
    assert [(line["reward/mean"], line["reward/unscored"]) for line in lines] == [(2, 0), (2, 0)]


def test_an_episode_that_hangs_does_not_beat_a_scored_one(recipe):
    source = """
        import asyncio, itertools
        numbers = itertools.count()
        class Game:
            def reset(self): return "go"
            async def step(self, action):
                await asyncio.sleep(0 if next(numbers) % 4 else 60)
                return "", -1, True
    """
    game(recipe, source, "agent.timeout_seconds=1")
    episodes = episodes_of(recipe, 1)
    assert {each["finish"] == "time" for each in episodes} == {True, False}
    assert {(each["reward"], each["components"][AGENT], each["advantage"]) for each in episodes} == {
        (-1, -1, 0)
    }


def test_alone_in_its_group_it_gets_the_lowest_reward_so_far():
    floors, (scored, hung) = Floors(), (episode_of([1], reply_of([2]), n, reward=n - 2.0) for n in (0, 2))
    hung.finish = "time"
    floors.apply([scored])
    floors.apply([hung])
    assert hung.reward == -2


def test_awaiting_a_cancelled_task_fails_only_that_episode(recipe):
    source = """
        import asyncio, itertools
        numbers = itertools.count()
        class Game:
            def reset(self): return "go"
            async def step(self, action):
                if next(numbers) == 0:
                    (task := asyncio.create_task(asyncio.sleep(60))).cancel()
                    await task
                return "", 1, True
    """
    assert game(recipe, source)[0]["rollout/failed"] == 1
    assert any("raised CancelledError" in (each["error"] or "") for each in episodes_of(recipe, 1))


@pytest.mark.parametrize(
    ("failure", "expected"),
    [("1 / 0", -1 / 3), ("float('nan')", -1 / 3), ("None", -1 / 3), ("unreachable()", 0)],
)
def test_a_reply_that_crashes_its_grader_is_evaluated_as_a_wrong_one(
    tmp_path, monkeypatch, failure, expected
):
    monkeypatch.setattr("rlhf.rewards.failures.FIRST_PAUSE_SECONDS", 0.001)
    source = f"""
        def unreachable(): raise ConnectionError
        def score(response): return {failure} if response == "crash" else int(response)
    """
    episodes = score([reward(tmp_path, source)], ["1", "-1", "crash"])
    metrics = evaluation_metrics("test", episodes)
    assert (metrics["eval/test/reward"], metrics["eval/test/unscored"]) == (pytest.approx(expected), 1)
    assert episodes[-1].reward is None


def test_the_eval_command_counts_such_replies_too(recipe, capsys):
    recipe.with_name("reward.py").write_text("def score(level): return 1 / (level % 2)")
    assert main(["eval", str(recipe), "--local", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)["test"]
    assert (result["reward"], result["unscored"], result["counted_as_wrong"]) == (pytest.approx(2 / 3), 2, 2)


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(3)", 3), ("raise ValueError", 1), ("return -1", 0)]
)
def test_a_forked_child_never_answers_for_its_parent(tmp_path, inline, ending, status):
    source = f"""
        import os, sys
        def score(response):
            if not (child := os.fork()):
                {ending}
            return int(response) + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """
    assert rewards_of(reward(tmp_path, source), ["10", "20"], inline) == [10 + status, 20 + status]


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize("is_package", [True, False])
def test_a_reward_file_may_import_from_its_package(tmp_path, inline, is_package):
    (folder := tmp_path / "json/rewards").mkdir(parents=True)  # named like a library
    if is_package:
        (folder / "__init__.py").touch()
        (folder.parent / "__init__.py").touch()
    (folder.parent / "above.py").write_text("A = 1")
    (folder / "beside.py").write_text("from ..above import A\nB = 2 * A")
    (folder / "mine.py").write_text(
        "from ..above import A\nfrom . import beside\ndef f(): return A + beside.B"
    )
    assert rewards_of(load(function=f"{folder}/mine.py:f"), ["a"], inline) == [3]


def test_a_packages_opening_runs_only_if_something_of_it_is_imported(tmp_path):
    (tmp_path / "__init__.py").write_text("VALUE = 1\nimport not_installed")
    (tmp_path / "beside.py").write_text("B = 2")
    assert rewards_of(reward(tmp_path, "from .beside import B\ndef score(): return B"), ["a"]) == [2]
    (tmp_path / "__init__.py").write_text("VALUE = 1")
    assert rewards_of(reward(tmp_path, "from . import VALUE\ndef score(): return VALUE"), ["a"]) == [1]


def test_a_decorated_trl_reward_is_told_of_written_for(tmp_path):
    source = """
        def logged(function): return lambda *args, **kwargs: function(*args, **kwargs)
        @logged
        def score(completions, **kwargs): return [1.0] * len(completions)
    """
    assert "set 'written_for'" in rewards_of(reward(tmp_path, source), ["a"])[0]
    assert rewards_of(reward(tmp_path, source, written_for="trl"), ["a"]) == [1]
