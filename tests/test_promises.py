"""The two promises: what a release made public keeps working, and what it stored keeps opening."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.cli import arguments, main
from tests.helpers import read_lines, stock_model
from tests.released import surface

RELEASES = sorted(each.parent for each in Path(surface.__file__).parent.glob("*/surface.txt"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=[each.name for each in RELEASES])
RUNS = [(each, name) for each in RELEASES for name in json.loads((each / "expected.json").read_text())]
every_run = pytest.mark.parametrize(("release", "name"), RUNS, ids=[f"{a.name}-{b}" for a, b in RUNS])


def broken_promises(release):
    """What is gone, and what has become required. Something required may become optional."""
    then, now = set((release / "surface.txt").read_text().splitlines()), set(surface.surface())
    gone = {line for line in then - now if not line.startswith("required ")}
    owners = {line.split()[1].partition("(")[0] for line in then if line.startswith(("flag ", "name "))}
    demanded = {line for line in now - then if line.startswith("required ")}
    return sorted(gone | {line for line in demanded if line.split()[1].partition("(")[0] in owners})


@every_release
def test_every_public_name_signature_flag_and_key_is_still_there(release):
    assert broken_promises(release) == []


def test_a_deleted_name_flag_or_key_is_noticed(monkeypatch):
    def parser_without_merge():
        parser = arguments.make_parser()
        export = parser._subparsers._group_actions[0].choices["export"]
        export._actions[:] = [each for each in export._actions if each.dest != "merge"]
        export.add_argument("--format", required=True)
        return parser

    schema = json.loads(surface.json_schema_text())
    del schema["properties"]["seed"]
    monkeypatch.setattr(rlhf, "__all__", [name for name in rlhf.__all__ if name != "by_group"])
    monkeypatch.setattr(surface, "make_parser", parser_without_merge)
    monkeypatch.setattr(surface, "json_schema_text", lambda: json.dumps(schema))
    expected = {
        "name rlhf.by_group",
        "flag export --merge alone",
        "required export --format",
        "key seed integer",
    }
    assert expected <= set(broken_promises(RELEASES[0]))


@pytest.fixture
def project(release, tmp_path):
    """Its files are as the release wrote them, so they still name the folder where that was."""
    return Path(shutil.copytree(release / "project", tmp_path / "project"))


def expected(release, name):
    return json.loads((release / "expected.json").read_text())[name]


@every_run
def test_a_stored_run_goes_on_as_it_did_in_its_release(release, project, name):
    recipe = project / f"{name}.yaml" if name == "grpo" else project / name / "recipe.yaml"
    assert rlhf.train(recipe, ["train.steps=5"], local=True) == project / name / "final"
    lines, wanted = read_lines(project / name / "metrics.jsonl"), expected(release, name)["resumed"]
    assert lines[:4] == read_lines(release / "project" / name / "metrics.jsonl")
    assert {key: lines[-1].get(key) for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-4)


@every_run
def test_a_stored_run_evaluates_exports_and_reports(release, project, name, tmp_path, capsys):
    run = project / name
    assert main(["eval", str(run), "--local", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test"]["reward"] == pytest.approx(
        expected(release, name)["reward"]
    )

    assert main(["export", str(run / "checkpoints/step-000003"), str(tmp_path / "saved")]) == 0
    ours, theirs = (
        load_file(next(each.glob("*.safetensors"))) for each in (tmp_path / "saved", run / "final")
    )
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
    assert main(["export", str(run), str(tmp_path / "merged"), "--merge"]) == 0
    models = stock_model(tmp_path / "merged"), stock_model(run / "final", project / "model")
    logits = (model(input_ids=torch.arange(4, 24)[None]).logits for model in models)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)

    assert main(["report", str(run), "-o", str(tmp_path / "report.html")]) == 0
    assert "step 3 of 3" in (tmp_path / "report.html").read_text()
