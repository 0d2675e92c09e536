"""`rlhf eval` and `rlhf check --probe`, as commands in this process."""

import json
import re

import numpy as np
import pytest

from rlhf.cli import main
from rlhf.tracking.estimates import Estimate, pass_at_k
from tests.helpers import read_lines, resend_earlier_weights, train, write_lines


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--local", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["test"]


def probe(capsys, recipe, *overrides):
    status = main(["check", str(recipe), "--probe", "--local", *overrides])
    assert not (recipe.parent / "run").exists()
    return status, "".join(capsys.readouterr())


def test_worked_values():
    assert [pass_at_k(4, successes, 2) for successes in range(5)] == pytest.approx([0, 1 / 2, 5 / 6, 1, 1])
    estimate = Estimate.of([[1, 0, 0], [0, 0, 0], [1, 1, 1, 1, 1, 1]], success=1)
    assert estimate.reward == pytest.approx(4 / 9)
    assert estimate.pass_at == pytest.approx({1: 4 / 9, 2: 5 / 9, 3: 2 / 3})
    reach = 4.3027 * np.std([2, 0, 4], ddof=1) / 3**0.5
    assert Estimate.of([[1, 3], [0], [4]], 1).interval == pytest.approx((2 - reach, 2 + reach), abs=1e-3)
    assert Estimate.of([[1]] * 8 + [[0]] * 2, 1).interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert Estimate.of([[0]] * 10, 1).interval == pytest.approx((0, 0.2775), abs=1e-4)
    assert Estimate.of([[0.5]], 1).interval is None


@pytest.mark.parametrize("truth", [0.02, 0.5, 0.97])
def test_the_interval_covers_the_truth_also_near_the_ends(truth):
    random = np.random.default_rng(0)
    chances = random.beta(2 * truth, 2 * (1 - truth), size=(300, 20, 1))
    intervals = [
        Estimate.of(each.tolist(), 1).interval for each in (random.random((300, 20, 4)) < chances) * 1.0
    ]
    assert all(0 <= low < high <= 1 for low, high in intervals)
    assert 0.92 < np.mean([low <= truth <= high for low, high in intervals]) < 1


@pytest.mark.parametrize("settings", [["algorithm=ppo"], ["model.lora=null"]], ids=["adapter", "full"])
def test_a_base_a_checkpoint_and_a_run_score_as_they_did_in_training(recipe, capsys, settings):
    logged, run = [line.get("eval/test/reward") for line in train(recipe, *settings)], recipe.parent / "run"
    files = {each: each.stat().st_mtime_ns for each in run.rglob("*")}
    found = [
        evaluate(capsys, recipe, *settings),
        evaluate(capsys, recipe, "--model", run / "checkpoints/step-000002"),
        evaluate(capsys, run),
    ]
    assert [each["reward"] for each in found] == pytest.approx(logged[::2]) and len({*logged[::2]}) == 3
    assert files == {each: each.stat().st_mtime_ns for each in run.rglob("*")}


def test_a_repeated_question_counts_once_and_an_outage_not_at_all(recipe, capsys, monkeypatch):
    monkeypatch.setattr("rlhf.rewards.failures.FIRST_PAUSE_SECONDS", 0.001)
    rows = [{"prompt": "often", "answer": 1, "index": n} for n in range(5)]
    write_lines(
        recipe.with_name("test.jsonl"), *rows, {"prompt": "once", "answer": 0}, {"prompt": "?", "answer": 2}
    )
    recipe.with_name("reward.py").write_text(
        "def score(answer):\n    if answer == 2: raise ConnectionError\n    return answer / 2"
    )
    result = evaluate(capsys, recipe, "--success", 0.5)
    assert (result["reward"], result["tasks"], result["episodes"], result["unscored"]) == (0.25, 2, 14, 2)
    assert result["pass_at"] == {"1": 0.5, "2": 0.5}
    assert main(["eval", str(recipe), "--local"]) == 0
    output = capsys.readouterr().out
    assert "over 2 distinct tasks" in output and "pass@2 0.000" in output and "ConnectionError" in output


@pytest.mark.parametrize(("name", "measure"), [("dpo", "dpo/loss"), ("reward_model", "ranking/accuracy")])
def test_an_offline_run_is_measured_by_its_own_loss(offline, capsys, name, measure):
    run = offline(name).parent
    expected = read_lines(run / "metrics.jsonl")[-1][f"eval/test/{measure}"]
    assert evaluate(capsys, run)[measure] == pytest.approx(expected, abs=1e-4)


def test_eval_says_what_it_lacks(recipe, capsys):
    assert main(["eval", str(recipe), "eval=null"]) == 2
    assert main(["eval", str(recipe.parent)]) == 2
    errors = capsys.readouterr().err
    assert "has no evaluation set" in errors and "has saved no model yet" in errors


@pytest.mark.parametrize("settings", [[], ["algorithm=ppo", "model.lora=null", "model.dtype=bfloat16"]])
def test_the_probe_shows_a_healthy_step(recipe, capsys, settings):
    status, output = probe(capsys, recipe, *settings)
    assert status == 0 and re.search(r"context .*what is \d.*<end>a:\n  loss ", output), output
    assert output.count("\nprompt     what is") == 4
    assert all(
        re.search(rf"^{name} +ok: ", output, re.M) for name in ("rewards", "update", "gap", "transfer")
    ), output


def test_the_probe_finds_weights_that_take_no_effect_even_without_a_gradient(recipe, capsys, monkeypatch):
    resend_earlier_weights(monkeypatch, at_version=1)
    recipe.with_name("reward.py").write_text("def score(): return 1")
    status, output = probe(capsys, recipe)
    assert status == 1 and "transfer   FAILED" in output and "vary within 0 of 4 groups" in output, output


def test_the_probe_finds_a_broken_reward(recipe, capsys):
    recipe.with_name("reward.py").write_text("def score(): return 1 / 0")
    status, output = probe(capsys, recipe)
    assert status == 1 and "scoring    FAILED: 16 of 16" in output and "reward.py, line 1" in output


@pytest.mark.parametrize(("name", "mark"), [("sft", "loss"), ("reward_model", "scored")])
def test_the_probe_shows_what_an_offline_stage_trains_on(recipe, pairs, capsys, name, mark):
    status, output = probe(capsys, recipe, f"algorithm={name}", f"data={pairs}", "eval=null", "rewards=[]")
    assert status == 0 and re.search(rf"^  {mark} .*\d+<end>", output, re.M) and "update     ok" in output, (
        output
    )


def test_the_other_commands_are_wired(recipe, tmp_path, capsys):
    train(recipe, "train.steps=1")
    assert main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "page.html")]) == 0
    assert "reward/mean" in (tmp_path / "page.html").read_text()
    capsys.readouterr()
    assert main(["schema"]) == 0 and "rollout" in json.loads(capsys.readouterr().out)["properties"]
