"""Kills and a full disk on one machine. Each run must end with the very weights of an unbroken one."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import rlhf
from tests.distributed.hosts import need_hosts
from tests.faults.traps import Audit, Traps
from tests.helpers import assert_same_run, episodes_of, read_lines, rlhf_command, run_command

METHODS = {
    "grpo": [],
    "ppo": ["algorithm=ppo", "algorithm.kl_target=0.01", "train={epochs: 2, schedule: cosine}"],
    "arpo": ["algorithm=arpo", "algorithm.select_tasks=8"],
}
SPARSE_REWARD = "def score(episode): return float(episode.sample == 0 and episode.group % 5 < 3)"


@pytest.fixture
def traps(tmp_path):
    return Traps(tmp_path / "traps")


def unbroken(recipe, *settings):
    return rlhf.train(recipe, [*settings, f"output_dir={recipe.parent}/unbroken"], local=True).parent


@contextmanager
def running(command, traps):
    """Gives the process, and a function that returns what it has printed. It is held at its first update."""
    log = traps.folder / "log"
    traps.arm("update")
    with log.open("w") as file:
        process = subprocess.Popen(command, env=os.environ | traps.environment, stdout=file, stderr=file)
    try:
        yield process, log.read_text
    finally:
        process.kill()
        process.wait()


def hold_after(step, point, run, traps, output):
    """Lets the run go from update to update until it has logged that step, and holds it at the next point."""
    while traps.held("update", output) and Audit(run).last_step() < step:
        traps.advance("update", "update")
    if point != "update":
        traps.advance("update", point)
    return traps.held(point, output)


@pytest.mark.parametrize("method", METHODS)
def test_sigkill_in_an_update_and_in_a_save(recipe, tmp_path, traps, method):
    recipe.with_name("reward.py").write_text(SPARSE_REWARD)
    settings, run = [*METHODS[method], "train.steps=9"], tmp_path / "run"
    for step, point, saved in ((3, "update", 2), (5, "save", 4)):
        with running(rlhf_command("train", recipe, "--local", *settings), traps) as (process, output):
            hold_after(step, point, run, traps, output).kill()
            assert process.wait(60) == -9
        traps.release(point)
        assert (
            max(each.parent.name for each in run.glob("checkpoints/*/manifest.json")) == f"step-{saved:06d}"
        )
    assert_same_run(rlhf.train(recipe, settings, local=True).parent, unbroken(recipe, *settings))
    lines = read_lines(run / "metrics.jsonl")[5:]
    assert method != "arpo" or any(line["replay/episodes"] for line in lines)
    assert method != "ppo" or len({line["policy/kl_coef"] for line in lines}) == len(lines)


def test_a_learner_restarts_exactly_until_its_fault_repeats(recipe, tmp_path, traps):
    settings, run = [*METHODS["ppo"], "train.steps=6", "recovery.max_restarts=1"], tmp_path / "run"
    with running(rlhf_command("train", recipe, *settings), traps) as (process, output):
        for step in (1, 3, 3):  # a checkpoint lies between the first two, and none between the last two
            learner = hold_after(step, "update", run, traps, output)
            learner.kill()
            traps.advance("update", "update")
        assert process.wait(120) == 1
    assert "Starting again from the first step" in output() and "Starting again from step-000002" in output()
    assert "error: The policy died in update. Its process was killed" in output(), output()
    assert "recovery.max_restarts allows 1" in output() and "Traceback" not in output()
    assert_same_run(rlhf.train(recipe, settings, local=True).parent, unbroken(recipe, *settings))


def test_sigterm_saves_though_the_generator_is_gone(recipe, tmp_path, traps):
    run = tmp_path / "run"
    with running(rlhf_command("train", recipe, "train.checkpoint_every=0"), traps) as (process, output):
        generator = hold_after(1, "generate", run, traps, output)
        process.terminate()
        generator.kill()
        assert process.wait(120) == 143, output()
    assert Audit(run).check_checkpoints() == 2 and "Traceback" not in output()


DEADLY_AGENT = """
import asyncio, os

async def play(task, policy):
    await asyncio.sleep(0.3)
    if task.row["level"] == 1:
        os._exit(1)
    await asyncio.sleep(0.3)
    await policy.chat(task.messages)
"""


def test_a_task_that_kills_its_worker_takes_no_other_with_it(recipe):
    recipe.with_name("deadly.py").write_text(DEADLY_AGENT)
    settings = (
        f"agent.function={recipe.parent}/deadly.py:play",
        "cluster.agent.workers=1",
        "data.shuffle=false",
    )
    result = run_command(rlhf_command("train", recipe, *settings, "train.steps=1", "eval=null"))
    assert result.returncode == 0, result.stdout + result.stderr
    unscored = [each for each in episodes_of(recipe, 1) if each["reward"] is None]
    assert [each["group"] for each in unscored] == [1] * 4 and "worker was lost" in unscored[0]["error"]


def test_a_disk_that_fills_during_a_save(recipe, tmp_path, traps):
    need_hosts()
    (disk := tmp_path / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=4m tmpfs {disk} && echo up && read -r _"
    with subprocess.Popen(
        ["unshare", "--mount", "sh", "-c", mount], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"up\n"
        run, inside = (
            Path(f"/proc/{holder.pid}/root{disk}/run"),
            ["nsenter", f"--target={holder.pid}", "--mount"],
        )
        command = [
            *inside,
            *rlhf_command("train", recipe, f"output_dir={disk}/run", "train.keep_checkpoints=1"),
        ]
        with running(command, traps) as (process, output):
            hold_after(3, "save", run, traps, output)
            with suppress(OSError):
                run.with_name("filling").write_bytes(bytes(2**23))
            traps.release("save")
            assert process.wait(120) == 1
        assert "error: A disk is full" in output() and "goes on from step-000002" in output(), output()
        assert [each.name for each in (run / "checkpoints").iterdir()] == ["step-000002"]
        assert Audit(run).check_checkpoints() == 2
        run.with_name("filling").unlink()
        assert run_command([*command, "--local"]).returncode == 0
        assert_same_run(run, unbroken(recipe))

        (run / "final").rename(run / "earlier")
        with suppress(OSError):
            run.with_name("filling").write_bytes(bytes(2**23))
        os.truncate(run.with_name("filling"), run.with_name("filling").stat().st_size - 2**14)
        result = run_command([*command, "--local"])
        assert result.returncode == 1 and re.search(r"error: A disk is full.*final\.partial", result.stderr)
        assert not (run / "final.partial").exists()
