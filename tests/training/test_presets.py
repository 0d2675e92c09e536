"""Whole runs of each online algorithm."""

import numpy as np
import pytest

from rlhf.errors import RunError
from rlhf.generation.generator import Generator
from rlhf.recipe.presets import METHODS, ONLINE
from tests.helpers import assert_same_run, episodes_of, train

TESTED_ELSEWHERE = ("grpo", "rloo", "dvpo", "loop", "arpo", "spear", "distill", "frozen", *METHODS)
VARIANTS = {name: [f"algorithm={name}"] for name in ONLINE if name not in TESTED_ELSEWHERE} | {
    "remax": ["algorithm=remax", "algorithm.kl_coef=0.005"],
    "joint": ["algorithm=ppo", "critic.placement=joint", "critic.joint_weight=0.2"],
    "full": ["algorithm=ppo", "model.lora=null", "train.epochs=2", "train.minibatch_episodes=6"],
}


@pytest.mark.parametrize("overrides", VARIANTS.values(), ids=VARIANTS)
def test_training_learns(recipe, overrides):
    lines = train(
        recipe,
        *overrides,
        "train.steps=25",
        "eval.every=0",
        "train.checkpoint_every=0",
        "rollout.prompts_per_step=4",
    )
    assert lines[-1]["eval/test/reward"] > lines[0]["eval/test/reward"] + 0.2
    assert max(line["policy/logprob_gap"] for line in lines[1:]) < 1e-4
    assert ("critic/loss" in lines[-1]) == ("algorithm=ppo" in overrides)


def test_dvpo_learns_from_a_frozen_value_model_alone(recipe, tmp_path, offline):
    settings = ["algorithm=dvpo", f"critic={offline('value_model')}", "algorithm.kl_coef=0.01"]
    lines = train(recipe, *settings, "train.steps=25", "eval.every=0", "train.checkpoint_every=0")
    assert lines[-1]["eval/test/reward"] > lines[0]["eval/test/reward"] + 0.2
    assert not (tmp_path / "run/checkpoints/step-000025/critic.safetensors").exists()
    unrewarded = train(
        recipe, *settings, "train.steps=25", "rewards=[]", "eval=null", f"output_dir={tmp_path}/none"
    )
    assert unrewarded[-1]["policy/loss"] == lines[-1]["policy/loss"] and "reward/mean" not in unrewarded[-1]


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "algorithm=ppo",
            "algorithm.kl_target=0.01",
            "algorithm.kl_horizon=20",
            "algorithm.entropy_coef=0.01",
        ],
        ["algorithm=ppo", "critic.placement=separate", "critic.lora=null", "critic.value_clip=0.1"],
        ["algorithm=ppo", "critic.placement=joint", "rollout.one_copy=true"],
        ["algorithm=dapo", "rollout.samples_per_prompt=2"],
    ],
    ids=["adaptive", "separate", "joint", "dapo"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(recipe, tmp_path, overrides):
    lines = train(recipe, *overrides, f"output_dir={tmp_path}/unbroken")
    train(recipe, *overrides, "train.steps=2")
    train(recipe, *overrides)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    if "policy/kl_coef" in lines[1]:
        assert [line["policy/kl_coef"] for line in lines[1:3]] == pytest.approx(
            [0.01, 0.01 * (1 - 0.2 * 12 / 20)]
        )


def test_remax_baselines_on_the_greedy_reply_of_the_same_batch(recipe, monkeypatch):
    recipe.with_name("reward.py").write_text(
        "def score(episode): return float(episode.action_ids.sum()) / 50"
    )
    batches, submit = [], Generator.submit
    monkeypatch.setattr(Generator, "submit", lambda self, batch: batches.append(batch) or submit(self, batch))
    greedy = f"eval.sets.test={{path: {recipe.parent}/train.jsonl, limit: 3, temperature: 0}}"
    before, step = train(
        recipe, "algorithm=remax", "algorithm.baseline_clip=1", "train.steps=1", "data.shuffle=false", greedy
    )
    assert [request.sampling.temperature for request in batches[1].values()] == [1, 1, 1, 1, 0] * 3
    assert (step["reward/greedy"], step["train/episodes"]) == (pytest.approx(before["eval/test/reward"]), 12)
    for episode in episodes_of(recipe, 1):
        assert episode["advantage"] == pytest.approx(
            np.clip(episode["reward"] - episode["greedy_reward"], -1, 1)
        )


def test_an_unscored_greedy_reply_leaves_its_group_out(recipe):
    recipe.with_name("reward.py").write_text(
        "def score(episode): return 1 / (episode.sample != 4 or episode.group)"
    )
    last = train(recipe, "algorithm=remax", "train.steps=1")[-1]
    assert (last["reward/unscored"], last["train/episodes"]) == (4, 8)
    assert "greedy baseline" in episodes_of(recipe, 1)[0]["error"]


def test_dynamic_sampling_fills_the_batch_with_mixed_groups(recipe):
    recipe.with_name("reward.py").write_text(
        "def score(episode): return episode.sample if episode.group % 3 == 0 else 9"
    )
    last = train(recipe, "algorithm=dapo", "algorithm.overlong_share=0.5", "train.steps=1")[-1]
    episodes = episodes_of(recipe, 1)
    assert {episode["group"] for episode in episodes if episode["advantage"] is not None} == {0, 3, 6}
    assert (last["rollout/prompts"], last["train/episodes"], last["reward/mean"]) == (9, 12, 6.5)


def test_dynamic_sampling_gives_up_and_keeps_what_was_learnt(recipe, tmp_path):
    recipe.with_name("reward.py").write_text(
        "def score(episode): return episode.sample * (episode.group < 3)"
    )
    with pytest.raises(RunError, match="step 2: rewards differed in only 0 of 12 groups"):
        train(recipe, "algorithm=dapo", "algorithm.sampling_rounds=2")
    train(recipe, "algorithm=dapo", "train.steps=1")
    assert (tmp_path / "run/final/adapter_model.safetensors").exists()


def test_discarding_every_cut_reply_is_called_out(recipe, capsys):
    train(recipe, "algorithm=dr_grpo", "rollout.ignore_eos=true", "guards.patience=2")
    assert "100% of the replies were cut" in capsys.readouterr().out
