"""Whole runs on the simulated device. Models are in bf16, as on any GPU, unless a test says otherwise."""

import json

import pytest
import torch

from rlhf.cli import main
from tests import tiny
from tests.algorithms.test_methods import ONLINE, method, samples  # noqa: F401
from tests.helpers import assert_same_run, episodes_of, read_lines, stock_model

FP32, WHOLE = "model.dtype=float32", "model.lora=null"
COUNTING = """
class Counting:
    def reset(self, seed):
        self.left = 2
        return f"go {seed}"

    def step(self, action):
        self.left -= 1
        return f"left {self.left}", sum(map(str.isdigit, action)) / 4, not self.left
"""
GRPO = {
    "lora": [],
    "fp32": [FP32, "train={epochs: 2, minibatch_episodes: 4}", "algorithm.entropy_coef=0.01"],
    "whole": [WHOLE, "train.activation_checkpointing=true", "rollout.temperature=0.8"],
    "one_copy": ["rollout.one_copy=true"],
    "one_whole_copy": ["rollout.one_copy=true", WHOLE],
    "streaming": ["rollout.max_staleness=1", "train.steps=3"],
}
BRIEFLY = {"archer": ["algorithm.critic_updates=2"], "oreal": ["rollout.prompts_per_step=2"]}
# Host waits and kernels in a whole step, after the first. A change that needs more should say why.
BUDGETS = {
    "lora": (7, 800),
    "ppo": (12, 1400),
    "agent": (10, 1400),
    "sft": (4, 250),
    "dpo": (5, 370),
    "reward_model": (3, 270),
}


def assert_within_budget(step, name):
    waits, kernels = BUDGETS[name]
    assert step["waits"].total() <= waits, step["waits"]
    assert step["kernels"] <= kernels


@pytest.mark.parametrize("name", GRPO)
def test_grpo(run, name):
    last = run(*GRPO[name])[-1]
    assert last["replays"]
    if name in BUDGETS:
        assert_within_budget(last, name)


def test_evaluation_with_top_p_and_greedy(run, tmp_path):
    path = str(tmp_path / "test.jsonl")
    sets = {"nucleus": {"path": path, "top_p": 0.8}, "greedy": {"path": path, "temperature": 0}}
    (line,) = run("train.steps=1", f"eval={json.dumps({'sets': sets})}")
    assert {"eval/nucleus/reward", "eval/greedy/reward"} <= line.keys()


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        ("qwen2", "bfloat16"),
        ("qwen3", "float32"),
        ("gemma2", "float32"),
        ("gpt_oss", "bfloat16"),
    ],
)
def test_biases_norms_soft_caps_windows_sinks_and_experts(run, model_folder, architecture, dtype):
    assert "policy/logprob_gap" in run(f"model={{path: {model_folder(architecture)}, dtype: {dtype}}}")[-1]


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("qwen3_5", "bfloat16"), ("lfm2", "float32"), ("mamba", "float32")]
)
def test_a_model_with_recurrent_layers(run, model_folder, architecture, dtype):
    (line,) = run(f"model={{path: {model_folder(architecture)}, dtype: {dtype}}}", "train.steps=1")
    assert "policy/logprob_gap" in line


@pytest.mark.parametrize("placement", ["backbone", "separate"])
def test_ppo(run, placement):
    last = run("algorithm=ppo", f"critic.placement={placement}")[-1]
    assert last["critic/grad_norm"] > 0
    assert_within_budget(last, "ppo")


@pytest.mark.parametrize("tuning", [[], [WHOLE]], ids=["lora", "whole"])
def test_a_moving_reference(run, tuning):
    assert run("algorithm.reference_decay=0.5", *tuning)[-1]["reference/discarded_norm"] < 1e-3


def test_an_agent(run, tmp_path):
    (tmp_path / "game.py").write_text(COUNTING)
    agent = f"agent.environment={tmp_path}/game.py:Counting"
    last = run("algorithm=loop", agent, "data=seeds:0..9", "rewards=[]")[-1]
    assert last["rollout/turns"] == 2
    assert_within_budget(last, "agent")


def offline_settings(name, data):
    return f"algorithm={name}", f"data={data}", "rewards=[]", "rollout.prompts_per_step=16"


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_an_offline_stage_gives_the_losses_that_it_does_on_a_cpu(request, offline, one_layer, pairs, name):
    final = offline(name, f"model.path={one_layer}", "train.steps=3", "eval=null")
    expected = read_lines(final.with_name("metrics.jsonl"))
    lines = request.getfixturevalue("run")(*offline_settings(name, pairs), "train.steps=3", FP32)
    (loss,) = (key for key in expected[0] if key.endswith("/loss"))
    for key in (loss, "policy/grad_norm"):
        assert [each[key] for each in lines] == pytest.approx([each[key] for each in expected], rel=1e-3)
    assert_within_budget(lines[-1], name)


def test_a_reward_model_is_trained_and_then_scores_for_ppo(run, recipe, tmp_path, pairs):
    assert_within_budget(run(*offline_settings("reward_model", pairs))[-1], "reward_model")
    judge = (tmp_path / "run/final").rename(tmp_path / "judge")
    last = run(
        "algorithm=ppo", f"rewards=[{{model: {judge}}}]", f"critic={judge}", f"output_dir={tmp_path}/ppo"
    )[-1]
    assert last["reward/unscored"] == 0


def test_a_stock_classifier_scores(run, recipe, tmp_path):
    judge = tiny.save_classifier(tmp_path / "judge", "bert", id2label={0: "BAD", 1: "GOOD"})
    run(f"rewards=[{{model: {judge}, label: GOOD}}]", "train.steps=1")
    assert all(0 < episode["reward"] < 1 for episode in episodes_of(recipe, 1))


def test_a_resume_changes_nothing(run, tmp_path):
    run(WHOLE, f"output_dir={tmp_path}/unbroken")
    run(WHOLE, "train.steps=1")
    run(WHOLE)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_export_merges_an_adapter(run, tmp_path, pairs, one_layer):
    run(*offline_settings("sft", pairs))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 0
    models = stock_model(tmp_path / "merged"), stock_model(tmp_path / "run/final", one_layer)
    logits = (model(input_ids=torch.arange(4, 24)[None]).logits for model in models)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ONLINE)
def test_an_online_method(run, method, name):  # noqa: F811
    assert "policy/logprob_gap" in run(*method(name), *BRIEFLY.get(name, ()), "rollout.one_copy=true")[-1]


@pytest.mark.parametrize(
    ("name", "critic"), [("alol", "value_model"), ("dqo", None), ("direct_advantage", "success_model")]
)
def test_an_offline_method(samples, run, tmp_path, name, critic):  # noqa: F811
    if critic:
        run(*offline_settings(critic, samples), f"output_dir={tmp_path}/critic")
    settings = [f"critic={tmp_path}/critic/final"] if critic else []
    assert run(*offline_settings(name, samples), *settings)[-1]["policy/grad_norm"] > 0
