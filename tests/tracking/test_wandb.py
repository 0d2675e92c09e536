"""The real W&B client, offline or against a stand-in on loopback."""

import importlib.util
import json
import os
import re
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import rlhf
from rlhf.errors import InputError
from rlhf.recipe.monitoring import TrackingSettings
from rlhf.tracking import wandb_sink
from rlhf.tracking.wandb_sink import WandbSink
from rlhf.tracking.wandb_workspace import create_workspace
from tests.helpers import episode_of, need, reply_of, run_command
from tests.wandb_server import StandIn, as_dict, read_records


@pytest.fixture
def server(monkeypatch, tmp_path):
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setattr(wandb_sink, "_URL_SECONDS", 60)
        yield server
        server.answering.set()
        server.shutdown()


def open_sink(folder, **settings):
    warnings = []
    options = {"judge_api_key": "k", "server": "http://me:p@127.0.0.1/a", "answer_key": "a"}
    config = {"train": {"steps": 7}, "rewards": [{"options": options}]}
    return WandbSink(TrackingSettings(**settings), folder, config, warnings.append), warnings


def history(file):
    return [as_dict(row.item) for row in read_records(file, "history")]


def service_of(sink):
    deadline = time.monotonic() + 60
    while not (found := psutil.Process(sink._process.pid).children()) or found[0].name() != "wandb-core":
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found[0]


def test_an_offline_run_holds_metrics_tables_and_the_recipe(tmp_path):
    episodes = [episode_of([1], reply_of([2, 3]), n // 5, n % 5, reward=n / 2) for n in range(100)]
    for episode in episodes:
        reply = {"role": "assistant", "content": "<script>x</script>\x1b\ud800"}
        episode.messages = [{"role": "user", "content": "q" * 9000}, reply]
    sink, warnings = open_sink(tmp_path, wandb="offline", table_every=5)
    for step in (1, 2, 7, 5):
        sink.log_episodes(step, episodes)
        sink.log(step, {"reward/mean": step / 10})
    sink.close(failed=True)

    assert warnings == []
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = history(file)
    rewards = [(row["step"], row["reward/mean"]) for row in rows if "reward/mean" in row]
    assert rewards == [(1, 0.1), (2, 0.2), (7, 0.7), (5, 0.5)]
    assert ("*", "step") in [(each.glob_name, each.step_metric) for each in read_records(file, "metric")]
    config = as_dict(read_records(file, "run")[0].config.update)
    options = {"judge_api_key": "[hidden]", "server": "http://[hidden]@127.0.0.1/a", "answer_key": "a"}
    assert (config["train"], config["rewards"]) == ({"steps": 7}, [{"options": options}])
    assert read_records(file, "exit")[0].exit_code == 1
    tables = {row["step"]: row["episodes/sample.path"] for row in rows if "reward/mean" not in row}
    assert list(tables) == [1, 5]
    table = json.loads((file.parent / "files" / tables[5]).read_text())
    last = dict(zip(table["columns"], table["data"][-1], strict=True))
    assert (len(table["data"]), last["step"], last["reward"], last["tokens"]) == (30, 5, 14.5, 2)
    assert last["reply"] == r"<script>x</script>\x1b\ud800" and len(last["prompt"]) == 4005


def test_a_sink_opened_again_resumes_the_run_and_outlasts_a_server_that_hangs(tmp_path, server, monkeypatch):
    sink, warnings = open_sink(tmp_path)
    run_id = (tmp_path / "wandb/run-id").read_text()
    sink.log(7, {"reward/mean": 0.7})
    sink.close(failed=False)
    assert warnings == [] and sink.location == f"{server.url}/a-team/rlhf/runs/{run_id}"
    assert [(row["step"], row["reward/mean"]) for row in server.history()] == [(7, 0.7)]

    server.requests.clear()
    monkeypatch.setattr(wandb_sink, "_CLOSING_SECONDS", 0.5)
    sink, warnings = open_sink(tmp_path)
    assert server.variables("RunResumeStatus")[0]["name"] == run_id and sink.location.endswith(run_id)
    server.answering.clear()
    service = service_of(sink)
    service.suspend()  # nothing takes what is logged any more
    for step in range(3000):  # far more than a pipe or a socket holds
        sink.log(step, {f"reward/component/{number}": 0.5 for number in range(20)})
    sink.close(failed=False)
    assert warnings == ["W&B did not finish in 0.5 s, and may lack the last steps."]
    _, alive = psutil.wait_procs([service], timeout=0.2)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_server_that_hangs_at_the_start_leaves_an_offline_run(tmp_path, server, monkeypatch):
    server.answering.clear()
    monkeypatch.setattr(wandb_sink, "_URL_SECONDS", 0)
    monkeypatch.setattr(wandb_sink, "_SERVER_SECONDS", 0.5)
    sink, warnings = open_sink(tmp_path)
    sink.log(1, {"reward/mean": 0.5})
    sink.close(failed=False)
    assert len(warnings) == 1 and "goes on offline" in warnings[0]
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert history(file)[0]["reward/mean"] == 0.5


def test_a_killed_service_costs_one_warning(tmp_path, server):
    sink, warnings = open_sink(tmp_path)
    service_of(sink).kill()
    for step in range(100):
        sink.log(step, {"reward/mean": 0.5})
    sink.close(failed=False)
    assert len(warnings) == 1 and "W&B is off for the rest of this run" in warnings[0]


@pytest.mark.filterwarnings("ignore:Pydantic V1 style")  # in wandb-workspaces
def test_a_workspace_draws_our_metrics_against_the_step(server, monkeypatch):
    need(importlib.util.find_spec("wandb_workspaces"), "wandb-workspaces is not installed")
    import wandb

    try:
        assert create_workspace("sums").startswith(f"{server.url}/a-team/sums?nw=")
    finally:
        wandb.teardown()
    (view,) = server.variables("upsertView")
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    charts = [panel["config"] for section in sections[:-1] for panel in section["panels"]]
    assert {chart["xAxis"] for chart in charts} == {"step"} and "episodes/sample" in json.dumps(sections[-1])
    for name in (
        "reward/mean",
        "eval/test/reward",
        "policy/logprob_gap",
        "eval/test/dpo/loss",
        "time/update",
        "speed/policy/mfu",
        "speed/generator/tokens_per_second",
        "memory/critic/gpu_gib",
        "simpo/accuracy",
    ):
        assert sum(bool(re.search(chart["metricRegex"], name)) for chart in charts) == 1

    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(InputError, match="wandb login"):
        create_workspace("sums")


def test_wandbs_own_agent_runs_a_sweep_with_a_folder_for_each_trial(server, recipe, tmp_path, monkeypatch):
    fixed = {
        "train.steps": 1,
        "tracking.wandb": "auto",
        "tracking.table_every": 0,
        "tracking.group": "rates",
        "tracking.tags": ["a", "b"],
    }
    trials = {"one": {"train.learning_rate": 1e-05, "train.max_grad_norm": None}, "two": {"seed": 2}}
    server.trials += [(name, fixed | own) for name, own in trials.items()]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    result = run_command(["wandb", "agent", "--count", "2", "a-team/rlhf/sweep1"], cwd=tmp_path, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    one, two = (rlhf.read_run(tmp_path / "run" / name).recipe for name in trials)
    assert (one["train"]["learning_rate"], one["train"]["max_grad_norm"], one["seed"], two["seed"]) == (
        1e-5,
        None,
        0,
        2,
    )
    runs = [each for each in server.variables("upsertBucket") if each.get("sweep")]
    assert {(e["name"], e["sweep"], e["groupName"], *e["tags"]) for e in runs} == {
        (name, "sweep1", "rates", "a", "b") for name in trials
    }
    assert sum("reward/mean" in line for line in server.history()) == 2, result.stdout
