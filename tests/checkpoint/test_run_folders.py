"""A run's folder when it is extended, damaged, added to, moved or copied."""

import json
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file

import rlhf
from rlhf.cli import main
from rlhf.errors import InputError, Interrupted
from rlhf.learning.learner import Learner
from rlhf.models.record import read_record
from tests.checkpoint.test_resume import on_call
from tests.helpers import read_lines, train

ADAPTER = "adapter_model.safetensors"


@pytest.fixture
def run(recipe):
    train(recipe, "train.steps=2")
    return recipe.with_name("run")


@pytest.fixture
def command(capsys):
    """Gives the exit status and all that was printed."""

    def call(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), "".join(capsys.readouterr())

    return call


def zero_the_end(file):
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_every_command_takes_a_runs_newest_model_and_says_its_step(
    recipe, run, tmp_path, monkeypatch, command
):
    assert "final, step 2" in command("export", run, tmp_path / "two")[1]
    on_call(monkeypatch, Learner, "update", 2, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(Interrupted):
        train(recipe, "train.steps=6")
    for arguments in (("export", run, tmp_path / "four"), ("eval", run, "--local")):
        status, output = command(*arguments)
        assert status == 0 and "step-000004, step 4" in output
    saved = load_file(run / "checkpoints/step-000004/policy.safetensors")
    for name, weight in load_file(tmp_path / "four" / ADAPTER).items():
        assert weight.equal(saved[name.replace("base_model.model.", "policy/")])


def test_a_damaged_checkpoint_is_named_with_the_last_good_one(recipe, run, tmp_path, command):
    train(recipe, "train.steps=6")
    for step in (4, 6):
        zero_the_end(run / f"checkpoints/step-00000{step}/policy.safetensors")
    for arguments in (
        ("train", recipe, "train.steps=8", "--local"),
        ("export", run / "checkpoints/step-000006", tmp_path / "new"),
    ):
        status, output = command(*arguments)
        assert status == 2 and "policy.safetensors does not match its checksum" in output
        assert f"The last good one is {run}/checkpoints/step-000002" in output


@pytest.mark.parametrize(
    "damage",
    [
        lambda final: zero_the_end(final / ADAPTER),
        lambda final: os.truncate(final / ADAPTER, 5000),
        lambda final: (final / ADAPTER).unlink(),
        lambda final: (final / "rlhf.json").write_text(""),
        lambda final: (final / "rlhf.json").write_text("[]"),
    ],
    ids=["zeros", "cut", "gone", "empty record", "other record"],
)
def test_a_damaged_final_is_refused_everywhere_and_written_again(recipe, run, tmp_path, command, damage):
    good = (run / "final" / ADAPTER).read_bytes()
    damage(run / "final")
    for arguments in (
        ("export", run, tmp_path / "new"),
        ("eval", run, "--local"),
        ("train", recipe, f"model={run}/final", f"output_dir={tmp_path}/next", "--local"),
    ):
        status, output = command(*arguments)
        assert status == 2 and "is damaged" in output and "checkpoints" in output
    train(recipe, "train.steps=2")
    assert (run / "final" / ADAPTER).read_bytes() == good


def test_a_cut_adapter_shows_without_checksums_too(run, tmp_path, command):
    record = json.loads((run / "final/rlhf.json").read_text())
    (run / "final/rlhf.json").write_text(json.dumps({k: v for k, v in record.items() if k != "checksums"}))
    os.truncate(run / "final" / ADAPTER, 5000)
    assert "is damaged" in command("export", run, tmp_path / "new")[1]


def test_a_torn_line_of_metrics_is_named(recipe, run, tmp_path, command):
    first, *rest = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join([first, '{"step": 1, "re\0\0\n', *rest]))
    for arguments in (("train", recipe, "--local"), ("report", run, "-o", tmp_path / "report.html")):
        status, output = command(*arguments)
        assert status == 2 and "metrics.jsonl line 2 is not a JSON object" in output


def test_a_users_files_outlive_further_training(recipe, run, command):
    (run / "final/model.gguf").write_text("mine")
    (run / "checkpoints/step-000002/notes.txt").write_text("mine")
    assert (
        command("export", run, run / "final/copy")[0]
        == command("export", run, run / "final/merged", "--merge")[0]
        == 0
    )
    assert not [each for each in (run / "final/copy").iterdir() if each.is_dir()]
    assert "already exists" in command("export", run, run / "final")[1]
    _, output = command("train", recipe, "train.keep_checkpoints=1", "train.keep_best=0", "--local")
    assert "may be outdated: copy, merged, model.gguf" in output and read_record(run / "final").step == 4
    assert (run / "final/model.gguf").read_text() == (run / "checkpoints/step-000002/notes.txt").read_text()


def test_they_also_outlive_a_kill_while_final_is_replaced(recipe, run):
    (run / "final/model.gguf").write_text("mine")
    (run / "final").rename(run / "final.replaced")
    train(recipe)
    assert (run / "final/model.gguf").exists() and not (run / "final.replaced").exists()


def test_a_copy_goes_on_by_itself_in_a_wandb_run_of_its_own(run, tmp_path):
    (run / "wandb").mkdir()
    (run / "wandb/run-id").write_text("original")
    copy = shutil.copytree(run, tmp_path / "copy")
    assert rlhf.train(copy / "recipe.yaml", ["train.steps=3"], local=True) == copy / "final"
    assert [read_record(each / "final").step for each in (run, copy)] == [2, 3]
    assert (run / "wandb/run-id").exists() and not (copy / "wandb/run-id").exists()


def test_a_moved_run_goes_on_where_it_is(run, tmp_path, command):
    (tmp_path / "archive").mkdir()
    for steps, name in ((3, "archive/first"), (4, "second")):
        run = run.rename(tmp_path / name)
        assert command("eval", run, "--local")[0] == 0
        assert "resuming from" in command("train", run / "recipe.yaml", f"train.steps={steps}", "--local")[1]
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == [0, 1, 2, 3, 4]
    assert not (tmp_path / "run").exists()


def test_an_output_dir_that_was_edited_by_hand_is_obeyed(run, tmp_path):
    file = run / "recipe.yaml"
    file.write_text(file.read_text().replace(f"output_dir: {run}", f"output_dir: {tmp_path}/other"))
    assert rlhf.train(file, local=True) == tmp_path / "other/final"


def test_a_copied_project_resumes(run, tmp_path, tmp_path_factory):
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "project")
    (copy / "reward.py").write_text((copy / "reward.py").read_text() + "# A comment.\n")
    assert len(train(copy / "recipe.yaml")) == 5 and len(read_lines(run / "metrics.jsonl")) == 3


def test_the_run_of_a_copied_project_uses_the_copys_files(run, tmp_path, tmp_path_factory):
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "project")
    (copy / "reward.py").write_text("def score(): return 7")
    assert train(copy / "run/recipe.yaml", "train.steps=3")[-1]["reward/mean"] == 7


def test_a_final_that_is_a_link_stays_one(recipe, run, tmp_path):
    (run / "final").symlink_to((run / "final").rename(tmp_path / "served"))
    train(recipe)
    assert (run / "final").is_symlink() and read_record(tmp_path / "served").step == 4


def test_a_default_that_is_written_out_and_a_new_label_change_nothing(recipe, model_folder):
    train(recipe, "algorithm=ppo", "train.steps=1")
    written_out = [
        *("model.revision=main", "model.dtype=float32", f"reference.path={model_folder()}"),
        *(
            "data.prompt_key=prompt",
            "data.answer_key=answer",
            "data.encoding=utf-8",
            "data.chat_template=true",
        ),
        *("train.minibatch_episodes=12", "critic.learning_rate=0.01", "algorithm.kl_estimator=k1"),
        "rewards.0.id=digits",
    ]
    assert train(recipe, "algorithm=ppo", "train.steps=2", *written_out)[-1]["reward/component/digits"] > 0
    for other in ("data.answer_key=level", "model.dtype=bfloat16", "train.minibatch_episodes=6"):
        with pytest.raises(InputError, match=other.partition("=")[0]):
            train(recipe, "algorithm=ppo", other)


def test_a_resume_near_the_end_leaves_a_guard_its_patience(recipe, run):
    recipe.with_name("reward.py").write_text("def score(): return 1")
    assert train(recipe, "guards.stop_on=[constant]")[-1]["step"] == 4
