"""Runs the code of docs/extending.md."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import rlhf
from rlhf.algorithms.losses import policy_loss
from rlhf.algorithms.objective import Forward
from rlhf.cluster.jobs.working_dir import pack
from rlhf.recipe.loading import load_recipe
from tests.helpers import assert_same_run, branching_episodes, episodes_of, refusal, train

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()


@pytest.fixture
def own(recipe):
    code, keys = (re.search(f"```{kind}\n(.*?)```", PAGE, re.S)[1] for kind in ("python", "yaml"))
    recipe.with_name("parts.py").write_text(code)
    recipe.write_text(yaml.dump(yaml.safe_load(recipe.read_text()) | yaml.safe_load(keys)))
    return recipe


def test_the_pages_parts_learn(own):
    lines = train(own, "train.steps=16", "eval.every=0", "train.checkpoint_every=0")
    assert lines[-1]["eval/test/reward"] > lines[0]["eval/test/reward"] + 0.2
    assert [line["replay/episodes"] for line in lines[1:4]] == [0, 4, 4]
    rewards = np.array([each["reward"] for each in episodes_of(own, 1)]).reshape(3, 4)
    leads = (rewards - np.median(rewards, axis=1, keepdims=True)).ravel()
    assert [each["advantage"] for each in episodes_of(own, 1)] == pytest.approx(leads, abs=1e-6)


def test_they_resume_and_are_sent_with_a_job(own, tmp_path):
    train(own, f"output_dir={tmp_path}/unbroken")
    train(own, "train.steps=2")
    train(own)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    (tmp_path / "job").mkdir()
    pack(load_recipe(own), [], tmp_path / "job")
    sent = Path(load_recipe(tmp_path / "job/recipe.yaml").algorithm.loss.removesuffix(":soft_clip"))
    assert sent.is_file() and sent.is_relative_to(tmp_path / "job")


@pytest.mark.parametrize(
    ("part", "body", "words"),
    [
        ("advantage", "[1.0]", "1 advantages for 12 episodes"),
        ("advantage", "[float('nan')] * 12", "a finite number"),
        ("advantage", "[[0] * 99] * 12", "a finite number"),
        ("advantage", "1 / 0", r"ZeroDivisionError.*bad.py, line 1"),
        ("loss", "first.sum()", "a loss for each action"),
        ("loss", "first.detach()", "no gradient"),
        ("replay", "first", "no subclass of rlhf.Replay"),
    ],
)
def test_a_part_that_returns_nonsense_stops_the_run(recipe, tmp_path, part, body, words):
    (tmp_path / "bad.py").write_text(f"def part(first, *_): return {body}")
    with pytest.raises(rlhf.InputError, match=words):
        train(recipe, f"algorithm.{part}={tmp_path}/bad.py:part", "eval=null")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("def before_advantages(self, fresh, *_): pass", "a list of scored episodes"),
        ("def before_advantages(self, fresh, *_): return 1 / 0", r"bad.py, line 3"),
        ("def after_advantages(self, fresh, *_): return fresh", "no fresh episode"),
        (
            "def after_advantages(self, new, _, n, dice): self.keep(new, n); return self.draw(1, dice)",
            "a finite number",
        ),
    ],
)
def test_so_does_a_replay_rule(recipe, tmp_path, body, words):
    (tmp_path / "bad.py").write_text(f"import rlhf\nclass Rule(rlhf.Replay):\n    {body}")
    with pytest.raises(rlhf.InputError, match=words):
        train(recipe, f"algorithm.replay={tmp_path}/bad.py:Rule", "eval=null")


def test_a_loss_sees_episodes_without_an_advantage(recipe, tmp_path):
    recipe.with_name("reward.py").write_text("def score(): return 1")
    (tmp_path / "mine.py").write_text("def likelihood(logprobs, *_): return -logprobs")
    (line,) = train(
        recipe,
        f"algorithm={{name: dr_grpo, truncated: keep, loss: '{tmp_path}/mine.py:likelihood'}}",
        "eval=null",
        "train.steps=1",
    )
    assert line["train/episodes"] == 12 and line["policy/grad_norm"] > 0


def test_a_loss_sees_one_episode_at_a_time_and_may_change_its_constants(tmp_path):
    body = "advantages -= advantages.mean(); return advantages * logprobs"
    (tmp_path / "mine.py").write_text(f"def centred(logprobs, old, advantages, settings): {body}")
    settings = rlhf.AlgorithmSettings(name="grpo", loss=f"{tmp_path}/mine.py:centred", correction="none")
    episodes = branching_episodes()
    logprobs = torch.zeros(sum(each.action_count for each in episodes), requires_grad=True)
    policy_loss(Forward(episodes, {"logprobs": logprobs}), settings).total.sum().backward()
    expected = np.concatenate([each.advantages - each.advantages.mean() for each in episodes])
    np.testing.assert_allclose(logprobs.grad, expected, atol=1e-6)


def test_a_misspelt_part_is_found_before_the_run(own, tmp_path):
    assert "Did you mean 'soft_clip'" in refusal(own, f"algorithm.loss={tmp_path}/parts.py:softclip")


def test_the_public_names_exist():
    assert all(getattr(rlhf, name) for name in rlhf.__all__)
