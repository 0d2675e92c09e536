"""The benchmarks reach into the package by name, so a change to it must not break them unnoticed."""

import json

import pytest

from benchmarks.sides import run_rlhf


@pytest.mark.parametrize("shared", [True, False])
def test_a_benchmarked_run_times_its_engine_and_its_learner(recipe, shared):
    settings = json.loads(recipe.read_text())
    settings["data"]["train"] = str(recipe.with_name("train.jsonl"))
    settings["rewards"] = [{"function": f"{recipe.with_name('reward.py')}:score"}]
    run = run_rlhf(recipe.parent, settings | {"eval": None}, "--local", shared=shared)
    calls = [line.split()[0] for line in run.output.with_name("busy").read_text().splitlines()]
    assert calls.count("update") == len(run.steps) == 4 and "_advance" in calls
    assert run.peak_bytes > 0 and run.overhead < 1
