import errno
import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.checkpoint.lock import RunLock
from rlhf.errors import InputError, Interrupted, RunError
from rlhf.learning.learner import Learner
from rlhf.training.rollouts import Rollouts
from tests import tiny
from tests.helpers import assert_same_run


def train(recipe, *overrides):
    return rlhf.train(recipe, overrides, local=True).parent


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").iterdir())


def on_call(monkeypatch, owner, name, number, action):
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(None)
        if len(calls) == number:
            action()
        return result

    monkeypatch.setattr(owner, name, wrapper)


@pytest.fixture
def unbroken(recipe, tmp_path):
    return train(recipe, f"output_dir={tmp_path / 'unbroken'}")


@pytest.mark.parametrize(
    ("owner", "method", "call", "saved"),
    [
        (Rollouts, "for_training", 4, [1]),
        (Learner, "update", 3, [2, 3]),
        (Rollouts, "for_evaluation", 2, [2]),
        (Rollouts, "for_evaluation", 3, [2, 4]),
    ],
    ids=["rollout", "update", "evaluation", "last evaluation"],
)
def test_ctrl_c_saves_the_last_whole_step(
    recipe, tmp_path, unbroken, monkeypatch, owner, method, call, saved
):
    on_call(monkeypatch, owner, method, call, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(Interrupted):
        train(recipe)
    assert saved_steps(tmp_path / "run") == saved
    assert_same_run(train(recipe), unbroken)


def test_a_save_that_fails_halfway_never_counts(recipe, tmp_path, unbroken, monkeypatch):
    def full_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    on_call(monkeypatch, Learner, "save_state", 2, full_disk)
    with pytest.raises(RunError, match=r"A disk is full.* goes on from step-000002"):
        train(recipe, "train.keep_checkpoints=1")
    assert saved_steps(tmp_path / "run") == [2]
    (tmp_path / "run/checkpoints/step-000003").mkdir()  # as a kill would leave it
    with (tmp_path / "run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "rew')
    assert_same_run(train(recipe, "train.keep_checkpoints=1", "train.keep_best=0"), unbroken)
    assert saved_steps(tmp_path / "run") == [4]


def test_full_bf16_weights_resume_from_their_fp32_copy(recipe, tmp_path):
    settings = ["model.lora=null", "model.dtype=bfloat16"]
    expected = train(recipe, *settings, f"output_dir={tmp_path / 'unbroken'}")
    train(recipe, *settings, "train.steps=2")
    assert_same_run(train(recipe, *settings), expected)
    checkpoint = expected / "checkpoints/step-000004"
    assert {file.name for file in checkpoint.iterdir()} == {
        "manifest.json",
        "policy.safetensors",
        "state.json",
    }
    tensors = load_file(checkpoint / "policy.safetensors")
    assert {"policy/lm_head.weight", "policy/lm_head.weight/exp_avg_sq"} <= tensors.keys()
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}


def test_the_resolved_recipe_runs_again_as_it_is(tmp_path, unbroken, capsys):
    assert_same_run(train(unbroken / "recipe.yaml", f"output_dir={tmp_path / 'again'}"), unbroken)
    train(unbroken / "recipe.yaml")
    assert "already finished" in capsys.readouterr().out


def test_a_named_checkpoint_starts_a_run_elsewhere(recipe, tmp_path, unbroken):
    resume = f"train.resume={unbroken / 'checkpoints/step-000002'}"
    train(recipe, resume, "train.steps=3")
    ours, theirs = (
        load_file(run / "final/adapter_model.safetensors") for run in (train(recipe, resume), unbroken)
    )
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    with pytest.raises(InputError, match="would overwrite"):
        train(recipe, resume, f"output_dir={unbroken}")


def test_resumes_that_would_mix_or_lose_work_are_refused(recipe, tmp_path):
    run = train(recipe, "train.steps=2")
    before = (run / "metrics.jsonl").read_text()
    refusals = {
        "train.learning_rate=0.5": r"train.learning_rate: 0.01 -> 0.5",
        "rewards.0.weight=2": r"rewards.0.weight: 1.0 -> 2.0",
        "train.resume=never": "holds a run",
        "train.steps=1": "is past train.steps",
        f"data.train={tmp_path}/test.jsonl": "data has changed",
        f"output_dir={tmp_path}": "recipe.yaml is not from a run",
    }
    for override, message in refusals.items():
        with pytest.raises(InputError, match=message):
            train(recipe, override)
    with RunLock(run).held(), pytest.raises(InputError, match="Another run"):
        train(recipe)
    assert (run / "metrics.jsonl").read_text() == before
    shutil.copy(tmp_path / "train.jsonl", tmp_path / "moved.jsonl")
    train(recipe, f"data.train={tmp_path}/moved.jsonl", "train.microbatch_tokens=30", "eval.every=1")
    assert saved_steps(run) == [2, 4]


def test_damaged_and_newer_checkpoints_are_refused(recipe):
    checkpoint = train(recipe, "train.steps=2") / "checkpoints/step-000002"
    os.truncate(checkpoint / "policy.safetensors", 100)
    with pytest.raises(InputError, match="damaged"):
        train(recipe)
    (checkpoint / "manifest.json").write_text(json.dumps({"format_version": 1000}))
    with pytest.raises(InputError, match="newer rlhf"):
        train(recipe)


def test_a_project_may_move_but_its_base_model_may_not_change(recipe, tmp_path, model_folder, unbroken):
    (tmp_path / "old").mkdir()
    for name in ("recipe.yaml", "reward.py", "train.jsonl", "test.jsonl"):
        (tmp_path / name).rename(tmp_path / "old" / name)
    shutil.copytree(model_folder(), tmp_path / "old/model")
    train(tmp_path / "old/recipe.yaml", f"model={tmp_path}/old/model", "train.steps=2")
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert_same_run(train(new / "recipe.yaml", f"model={new}/model"), unbroken)
    tiny.save_model("llama", new / "model", initializer_range=0.1)
    with pytest.raises(InputError, match="have changed since"):
        train(new / "recipe.yaml", f"model={new}/model", "train.steps=5")
