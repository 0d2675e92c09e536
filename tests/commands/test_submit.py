"""What `rlhf submit` does before it reaches a cluster, and runs whose folder is a URL."""

import os

import fsspec
import pytest

import rlhf
from rlhf.cli import main
from rlhf.cluster.jobs import working_dir as parcel
from rlhf.cluster.jobs.secrets import FORWARDED, SEALED, seal, unseal
from rlhf.errors import InputError
from rlhf.recipe.loading import load_recipe
from tests.helpers import assert_same_run, refusal

NOWHERE = ("--address", "http://127.0.0.1:0")  # never tried: each mistake is found first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "would land in the job's temporary folder"),
        (["output_dir=runs/a"], "would land in the job's temporary folder"),
        (["output_dir=/runs/a", "train.stepz=1"], "Did you mean 'steps'"),
        (["output_dir=/runs/a", "--env", "NOT_SET_ANYWHERE"], "Export it first"),
        (["output_dir=/runs/a", "--env", "KEY=hunter2"], "takes only a name"),
        (["output_dir=/runs/a", "--resubmit=2", "--detach"], "Remove --detach"),
        (["output_dir=/runs/a", "--pip", "missing.txt"], "Check the path"),
        (["output_dir=/runs/a", "--pip", "git+https://me:hunter2@example.com/a"], "credentials"),
        (["output_dir=/runs/a", "--address", "head:6379"], "URL of Ray's dashboard"),
    ],
)
def test_mistakes_are_found_before_anything_is_sent(recipe, capsys, arguments, message):
    assert main(["submit", *NOWHERE, str(recipe), *arguments]) == 2
    error = capsys.readouterr().err
    assert message in error and "hunter2" not in error


def test_a_job_started_by_other_means_cannot_write_into_its_own_folder(recipe, tmp_path):
    folder = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1/run"
    assert "job's temporary folder" in refusal(recipe, f"output_dir={folder}")


def test_the_parcel_holds_code_and_small_data_but_no_secrets(recipe, tmp_path, tmp_path_factory, monkeypatch):
    for name in ("lib/helper.py", ".env", ".git/hook.py", "venv/pyvenv.cfg", "venv/big.py", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("")
    monkeypatch.setattr(parcel, "MAX_BYTES", 400)
    folder = tmp_path_factory.mktemp("parcel")
    with_tools = load_recipe(recipe, [f"agent.tools=[python, '{tmp_path}/lib/helper.py:add']"])
    assert parcel.pack(with_tools, [], folder) == [str(tmp_path / "train.jsonl")]
    shipped = {str(file.relative_to(folder / "files")) for file in folder.glob("files/**/*.*")}
    assert (
        shipped == {"reward.py", "lib/helper.py", "test.jsonl"} and (folder / "rlhf/cli/actions.py").exists()
    )
    packed = load_recipe(folder / "recipe.yaml")
    assert packed.rewards[0].function == f"{folder}/files/reward.py:score"
    assert packed.agents[0].tools == ["python", f"{folder}/files/lib/helper.py:add"]
    assert packed.data.train == str(tmp_path / "train.jsonl")


def test_variables_open_only_with_the_token_that_sealed_them(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RAY_AUTH_TOKEN": "ours", "KEY": "hunter2"})
    sealed = seal(["KEY"])
    assert "hunter2" not in sealed[SEALED]
    monkeypatch.setattr(os, "environ", {"RAY_AUTH_TOKEN": "ours", **sealed})
    unseal()
    assert os.environ == {"RAY_AUTH_TOKEN": "ours", "KEY": "hunter2", FORWARDED: "KEY"}
    monkeypatch.setattr(os, "environ", {"RAY_AUTH_TOKEN": "theirs", **sealed})
    with pytest.raises(InputError, match="a token that this cluster does not have"):
        unseal()


def test_a_run_at_a_url_resumes_and_ends_as_one_on_a_disk(recipe, tmp_path):
    url, settings = (
        f"memory://{tmp_path.name}/run",
        ["train={keep_checkpoints: 1, keep_best: 0}", "tracking.wandb=offline"],
    )
    expected = rlhf.train(recipe, settings, local=True).parent
    for steps in (2, 4):
        final = rlhf.train(recipe, [*settings, f"output_dir={url}", f"train.steps={steps}"], local=True)
    assert str(final) == f"{url}/final"
    fsspec.filesystem("memory").get(url, str(copy := tmp_path / "copy"), recursive=True)
    assert_same_run(copy, expected)
    assert [each.name for each in (copy / "checkpoints").iterdir()] == ["step-000004"]


def test_a_url_that_fsspec_cannot_open_is_refused(recipe):
    assert "Cannot open nosuch://bucket/run" in refusal(recipe, "output_dir=nosuch://bucket/run")
