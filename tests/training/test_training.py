"""Whole runs in this process."""

import asyncio
import io
import shutil

import numpy as np
import pytest
from rich.console import Console

from rlhf.cli import main
from rlhf.cluster.local import LocalGroup
from rlhf.cluster.weight_sync import WeightSync
from rlhf.errors import RunError
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.monitoring import TrackingSettings
from rlhf.recipe.train import TrainSettings
from rlhf.tracking.console import Display
from rlhf.tracking.metrics import evaluation_metrics
from rlhf.tracking.wandb_sink import choose_mode
from rlhf.training.online import OnlineStage
from rlhf.training.remote_role import RemoteRole
from tests import tiny
from tests.helpers import (
    branching_episodes,
    episode_of,
    episodes_of,
    logprobs_of,
    make_learner,
    read_lines,
    reply_of,
    resend_earlier_weights,
    stock_logprobs,
    stock_model,
    train,
)


@pytest.mark.parametrize(
    "overrides",
    [
        ["algorithm=grpo"],
        ["algorithm=rloo", "algorithm.kl_coef=0.001", "train.epochs=2", "train.minibatch_episodes=6"],
        ["model.lora=null", "rollout.temperature=0.8", "train.activation_checkpointing=true"],
    ],
    ids=["grpo", "rloo", "full"],
)
def test_training_learns(recipe, overrides, capsys):
    lines = train(recipe, "train.steps=25", "eval.every=10", "train.checkpoint_every=0", *overrides)
    assert [line["step"] for line in lines] == list(range(26))
    assert [line["step"] for line in lines if "eval/test/reward" in line] == [0, 10, 20, 25]
    assert lines[-1]["eval/test/reward"] > lines[0]["eval/test/reward"] + 0.3
    assert max(line["policy/logprob_gap"] for line in lines[1:]) < 1e-4
    assert lines[1]["policy/kl"] < 1e-10 < 0.01 < lines[-1]["policy/kl"]
    assert f"{sum(line['train/updates'] for line in lines[1:])} optimiser updates" in capsys.readouterr().out


@pytest.mark.parametrize("lora", ["{rank: 2}", "null"])
def test_stock_libraries_load_the_policy_that_sampled_the_next_step(recipe, tmp_path, model_folder, lora):
    train(recipe, f"model.lora={lora}", "train.steps=2")
    stock = stock_model(shutil.copytree(tmp_path / "run/final", tmp_path / "two"), model_folder())
    assert (tmp_path / "two/tokenizer.json").exists()
    train(recipe, f"model.lora={lora}", "train.steps=3")
    episodes = episodes_of(recipe, 3)
    assert [(episode["group"], episode["sample"]) for episode in episodes] == [
        divmod(n, 4) for n in range(24, 36)
    ]
    for episode in episodes:
        (sequence,) = episode["sequences"]
        start, ids = sequence["action_mask"].index(1), sequence["token_ids"]
        expected = stock_logprobs(stock, episode_of(ids[:start], reply_of(ids[start:]))).detach()
        np.testing.assert_allclose(sequence["logprobs"], [0] * start + expected.tolist(), atol=2e-4)
        assert sequence["versions"][-1] == 2
        assert (episode["finish"] == "stop") == (ids[-1] in (tiny.EOS, tiny.END_OF_TURN))
        assert [message["role"] for message in episode["messages"]] == ["user", "assistant"]


def test_several_updates_all_start_from_the_policy_before_the_first(model_folder):
    learner, episodes = make_learner(model_folder(), learning_rate=0.05), branching_episodes()
    for index, episode in enumerate(episodes):
        episode.reward = float(index)
    before = logprobs_of(learner, episodes)
    roles = {"policy": RemoteRole(LocalGroup(learner), learner.roles["policy"].spec)}
    passes = TrainSettings(epochs=2, minibatch_episodes=5)
    stage = OnlineStage(None, roles, AlgorithmSettings(name="grpo"), None, passes, max_length=8, seed=0)
    metrics = asyncio.run(stage.learn(episodes, 1))
    for episode, logprobs in zip(episodes, before, strict=True):
        np.testing.assert_allclose(episode.old_logprobs, logprobs, atol=1e-4)
    assert metrics["train/updates"] == 6 and metrics["policy/clipped_share"] > 0.1


def test_one_update_without_kl_needs_no_other_pass(recipe, monkeypatch):
    monkeypatch.setattr(Learner, "forward_only", lambda *_, **__: pytest.fail("a pass without a gradient"))
    assert train(recipe, "algorithm.kl_coef=0")[-1]["policy/grad_norm"] > 0


def test_a_generator_that_misses_a_version_stops_the_run(recipe, monkeypatch):
    load = Generator.load_weights
    monkeypatch.setattr(
        Generator, "load_weights", lambda self, bucket: 1 if bucket.version == 2 else load(self, bucket)
    )
    with pytest.raises(RunError, match="holds version 1 after 2 was sent"):
        train(recipe)


def test_a_skipped_transfer_stops_the_run(recipe, monkeypatch):
    monkeypatch.setattr(WeightSync, "send", lambda self, version: asyncio.sleep(0))
    with pytest.raises(RunError, match="Step 2 was given tokens that are 1 versions old"):
        train(recipe)


@pytest.mark.parametrize("staleness", [0, 2])
def test_weights_that_take_no_effect_trip_the_alarm(recipe, monkeypatch, capsys, staleness):
    resend_earlier_weights(monkeypatch, at_version=2)
    gaps = [line["policy/logprob_gap"] for line in train(recipe, f"rollout.max_staleness={staleness}")[1:]]
    assert [gap < 1e-4 for gap in gaps] == [True, True, False, True]
    assert "warning: step 3: sampler and learner differ" in capsys.readouterr().out


def test_constant_rewards_are_called_out_and_cost_no_backward_pass(recipe, capsys):
    recipe.with_name("reward.py").write_text("def score(): return 0.35")
    last = train(recipe, "algorithm.kl_coef=0")[-1]
    assert (last["train/episodes"], last["policy/grad_norm"], last["reward/constant_group_share"]) == (
        0,
        0,
        1,
    )
    assert last["policy/logprob_gap"] < 1e-4
    assert "rewards are constant" in capsys.readouterr().out


def test_unscored_episodes_leave_baseline_and_loss(recipe, capsys):
    recipe.with_name("reward.py").write_text("def score(episode): return [1, None, 0][episode.sample]")
    last = train(recipe, "train.steps=1", "algorithm=rloo")[-1]
    assert (last["reward/mean"], last["reward/unscored"], last["train/episodes"]) == (0.5, 6, 6)
    assert [(e["reward"], e["advantage"]) for e in episodes_of(recipe, 1)[:4]] == [
        (1, 1),
        (None, None),
        (0, -1),
        (None, None),
    ]
    assert "6 of 12 training episodes are unscored" in capsys.readouterr().out
    assert (
        main(
            [
                "train",
                str(recipe),
                "--local",
                f"output_dir={recipe.parent}/strict",
                "guards.max_unscored_share=0.4",
            ]
        )
        == 1
    )


def test_a_reward_that_always_fails_ends_the_run(recipe, capsys):
    recipe.with_name("reward.py").write_text("def score(): return 1 / 0")
    assert main(["train", str(recipe), "--local"]) == 1
    assert "ZeroDivisionError: division by zero (reward.py, line 1)" in capsys.readouterr().err
    assert not any("reward/mean" in line for line in read_lines(recipe.parent / "run/metrics.jsonl"))
    assert (recipe.parent / "run/checkpoints/step-000003/manifest.json").exists()


def test_each_task_counts_once_in_an_evaluation():
    rewards = [(0, 1.0), (0, 1.0), (0, 1.0), (1, 0.0), (1, None), (1, None)]
    metrics = evaluation_metrics(
        "set", [episode_of([1], reply_of([2]), group, reward=r) for group, r in rewards]
    )
    assert (metrics["eval/set/reward"], metrics["eval/set/unscored"]) == (0.5, 2)


def test_evaluation_sets_sample_in_their_own_way(recipe):
    recipe.with_name("reward.py").write_text("def score(episode): return float(episode.action_ids.sum())")
    ways = {"greedy": "temperature: 0", "k": "top_k: 1", "p": "top_p: 1e-6", "free": "top_p: 1"}
    sets = [f"eval.sets.{name}={{path: {recipe.parent}/test.jsonl, {way}}}" for name, way in ways.items()]
    first = train(
        recipe,
        *sets,
        "eval.sets.test={limit: 1, max_new_tokens: 1}",
        "train.steps=1",
        "rollout.ignore_eos=true",
    )[0]
    assert (
        first["eval/greedy/reward"]
        == first["eval/k/reward"]
        == first["eval/p/reward"]
        != first["eval/free/reward"]
    )
    assert (first["eval/test/response_tokens"], first["eval/free/response_tokens"]) == (1, 8)


def test_rollout_limits_and_stops(recipe):
    letter_e = tiny.make_tokenizer().convert_tokens_to_ids("e")
    settings = ["rollout.stop=[a]", f"rollout.stop_token_ids=[{letter_e}]", "rollout.max_episode_tokens=40"]
    train(
        recipe,
        *settings,
        "rollout.max_new_tokens=600",
        "rollout.samples_per_prompt=16",
        "data.shuffle=false",
        "train.steps=1",
        "tracking.episodes_per_step=40",
    )
    episodes = episodes_of(recipe, 1)
    assert [episode["messages"][0]["content"] for episode in episodes[::16]] == [
        "what is 0 + 0?",
        "what is 1 + 1?",
    ]
    replies = [episode["messages"][1]["content"] for episode in episodes]
    assert not any("e" in reply or "a" in reply[:-1] for reply in replies) and any(
        "a" in reply for reply in replies
    )
    assert max(len(episode["sequences"][0]["token_ids"]) for episode in episodes) == 40


def test_seeds_differ_between_runs_and_steps(recipe, tmp_path):
    settings = ["train.learning_rate=0", "rollout.prompts_per_step=7", "data.shuffle=false", "train.steps=2"]
    rewards = [
        line["reward/mean"]
        for s in (0, 1)
        for line in train(recipe, *settings, f"seed={s}", f"output_dir={tmp_path}/{s}s")[1:]
    ]
    assert len(set(rewards)) == 4


def test_a_template_from_the_recipe_travels_with_the_model(recipe, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}:")
    train(recipe, f"data.chat_template={tmp_path}/own.jinja", "train.steps=1")
    assert (tmp_path / "run/final/chat_template.jinja").read_text() == "{{ messages[0].content }}:"


def test_wandb_runs_offline_without_a_login(recipe, tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert choose_mode(TrackingSettings()) == "offline"
    train(recipe, "tracking={wandb: auto, project: a-project, entity: a-team, name: a-name}", "train.steps=1")
    (log,) = tmp_path.glob("run/wandb/offline-run-*/run-*.wandb")
    assert all(word in log.read_bytes() for word in (b"a-project", b"a-team", b"a-name", b"eval/test/reward"))
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password key")
    assert choose_mode(TrackingSettings()) == "online"


def test_model_text_stays_text_on_the_console():
    display, screen = Display(), io.StringIO()
    display._console = Console(file=screen, width=200)
    episode = episode_of([1], reply_of([2]))
    episode.messages = [{"content": "q"}, {"content": "[/red] :smile: \x1b[2J\r\u202e"}]
    display.show_episode(episode)
    display.print_sample()
    display._console.print(display._render())
    assert screen.getvalue().count(r"[/red] :smile: \x1b[2J\r\u202e") == 2
