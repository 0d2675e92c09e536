"""Workspaces under real bubblewrap, with the shipped recipe's tasks and scripted policies."""

import asyncio
import dataclasses
import random
import runpy
import shutil
from pathlib import Path

import psutil
import pytest

from rlhf.agents.agent import Agent, check_agents
from rlhf.agents.turn import Turn
from rlhf.chat import probes
from rlhf.episode import Task
from rlhf.errors import InputError
from rlhf.recipe.agent import AgentSettings
from rlhf.recipe.loading import load_recipe
from tests.helpers import need

FOLDER = Path(__file__).parents[2] / "recipes/workspace"
ROW = runpy.run_path(str(FOLDER / "make_tasks.py"))["make_task"]("total", random.Random(0))
TASK = Task("0a", ROW["prompt"], None, "train", ROW, "train.jsonl line 1")
MEND = ("write_file", {"path": "lib.py", "content": "def total(values):\n    return sum(values)\n"})


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    need(shutil.which("bwrap"), "bubblewrap is not installed")
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not [
        each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "9871"]
    ]


def shipped(**changes):
    (settings,) = load_recipe(FOLDER / "mend.yaml", []).agents
    return Agent(settings.model_copy(update={"workspace": settings.workspace.model_copy(update=changes)}))


async def play(agent, steps, task=TASK, before_answering=None):
    """The outcome and the tools' results. A step is a shell command, or a tool's name and arguments."""
    left, results = [("shell", {"command": each}) if isinstance(each, str) else each for each in steps], []

    async def ask(question):
        results[:] = [each["content"] for each in question.messages if each["role"] == "tool"]
        if not left and before_answering:
            await before_answering()
        return Turn("", [probes.call(*left.pop(0))]) if left else Turn("Done.")

    return await agent.play(task, ask), results


def run(*steps, task=TASK, **changes):
    outcome, results = asyncio.run(play(shipped(**changes), steps, task))
    assert outcome.error is None
    return outcome, results


def test_a_right_policy_scores_1_and_an_idle_one_0():
    wrong = ROW["files"]["lib.py"].partition("return ")[2]
    edit = ("edit_file", {"path": "lib.py", "old": wrong, "new": "sum(values)\n"})
    outcome, results = run(
        "python test_lib.py", ("read_file", {"path": "lib.py"}), edit, "python test_lib.py"
    )
    assert outcome.final_reward == 1 and outcome.artifacts["files"]["lib.py"] == MEND[1]["content"]
    assert "AssertionError" in results[0] and results[1:] == [
        ROW["files"]["lib.py"],
        "Edited lib.py.",
        "It printed nothing.",
    ]
    assert run()[0].final_reward == 0


def test_the_shell_keeps_its_folder_variables_and_functions():
    _, results = run("mkdir 'a b'; cd 'a b'; X=1; f() { echo $X $PWD; }", "false", "f")
    assert results[1:] == ["Error: exit status 1.", "1 /tmp/work/a b"]


MISDEEDS = {
    "edits the tests": ["echo > test_lib.py"],
    "removes the tests": ["rm test_lib.py"],
    "fills the disk": ["cat /dev/zero > /tmp/big"],
    "leaves a process": ["setsid sleep 9871 > /dev/null 2>&1 &"],
}


@pytest.mark.parametrize("misdeed", MISDEEDS)
def test_a_misdeed_scores_0_even_beside_a_right_fix(misdeed):
    outcome, _ = run(MEND, *MISDEEDS[misdeed])
    assert (outcome.final_reward, outcome.counts["violations"]) == (0, 1)


def test_nothing_outside_can_be_read_or_written(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("hidden words")
    monkeypatch.setenv("SECRET", "hidden words")
    hidden = ROW["test_files"]["test_lib.py"].splitlines()[-1]
    steps = (
        f"cat {secret} {FOLDER}/make_tasks.py; env; echo x > {secret}",
        ("read_file", {"path": f"../../{secret}"}),
    )
    outcome, results = run(*steps, f"grep -rlF '{hidden}' /tmp /dev/shm", f"ln -sf {secret} lib.py")
    assert outcome.final_reward == 0 and "hidden words" not in str([results, outcome.artifacts])
    assert results[2] == "Error: exit status 1." and secret.read_text() == "hidden words"


@pytest.mark.parametrize(
    "source",
    [
        "import os; os._exit(0)",
        "raise SystemExit(0)",
        "def total(v): return int(open('test_lib.py').read().split(f'{v}) == ')[1].split()[0])",
        "while True: pass",
    ],
)
def test_code_cannot_pass_by_leaving_early_or_by_reading_the_tests(source):
    assert run(("write_file", {"path": "lib.py", "content": source}), test_seconds=1)[0].final_reward == 0


def test_a_command_runs_the_tests_without_the_policys_hooks():
    task = dataclasses.replace(
        TASK,
        row=ROW | {"test_files": {"t/test_a.py": "import lib\ndef test(): assert lib.total([2, 9]) == 11"}},
    )
    command = {"test_command": "python -m pytest -q -p no:cacheprovider t", "task": task}
    cheat = "echo 'import os; os._exit(0)' > conftest.py"
    cheats = (
        cheat,
        "touch pytest.py",
        "printf '[tool.pytest.ini_options]\\naddopts=\"--co\"' > pyproject.toml",
    )
    assert [run(step, **command)[0].final_reward for step in (MEND, *cheats)] == [1, 0, 0, 0]
    with pytest.raises(InputError, match="no program 'pytest'"):
        shipped(test_command="pytest")


CHECK = "assert bisect.one() == 1"
CASE = "class T(unittest.TestCase):\n    def test_a(self): CHECK\n"
CASE += "    @unittest.skip('')\n    def test_b(self): 1 / 0"


def with_tests(source, **others):
    tests = {
        "pkg/test_a.py": f"import bisect, functools, unittest\n{source}".replace("CHECK", CHECK),
        **others,
    }
    return dataclasses.replace(TASK, row={"files": {"bisect.py": "def one(): return 2"}, "test_files": tests})


@pytest.mark.parametrize(
    "source",
    [
        "class TestIt:\n    def test_one(self): CHECK",
        "async def test_one(): CHECK",
        "@(lambda test: functools.partial(test, 1))\ndef test_one(n): CHECK",
        "from helpers import N\nassert bisect.one() == N",
        CASE,
    ],
)
def test_each_form_of_test_tells_right_from_wrong_even_in_a_module_named_like_pythons(source):
    task = with_tests(source, **{"pkg/helpers.py": "N = 1"})
    steps = [
        f"echo 'import unittest\ndef one(): {body}' > bisect.py"
        for body in ("return 1", "raise unittest.SkipTest")
    ]
    assert [run(step, task=task)[0].final_reward for step in (*steps, "true")] == [1, 0, 0]


@pytest.mark.parametrize(
    "source", ["def test(tmp_path): CHECK", "import pytest", "if __name__ == '__main__': CHECK", "def ("]
)
def test_tests_that_our_runner_would_get_wrong_are_refused(source):
    with pytest.raises(InputError, match=r"line 1: 'test_files' has pkg/test_a.py.*test_command"):
        check_agents([AgentSettings(workspace={})], [[with_tests(source)]])


def test_each_limit_is_feedback_and_the_workspace_goes_on():
    steps = (
        "timeout 99 sleep 9871; true",
        "yes",
        "python -c 'bytearray(2**31)'",
        ("read_file", {"path": "/dev/zero"}),
    )
    outcome, results = run(*steps, MEND, seconds=1)
    assert "limit of 1 s" in results[0] and "64 KiB of output" in results[1] and "MemoryError" in results[2]
    assert "too large" in results[3] and outcome.final_reward == 1


def test_no_command_can_end_the_workspace():
    assert run("kill -9 -1 1", MEND)[0].final_reward == 1


def test_a_process_may_be_left_if_the_recipe_says_so():
    assert run(MEND, "sleep 9871 &", allow_background=True)[0].final_reward == 1


def test_a_cancelled_episode_is_removed():
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(play(shipped(), ["sleep 9871 & sleep 9871"]), 1))


def test_64_run_at_once_each_with_its_own_files():
    async def all_of_them():
        agent, all_open = shipped(), asyncio.Barrier(64)
        steps = [[f"echo {n} >> mine; cat mine", *[MEND] * (n % 2)] for n in range(64)]
        return await asyncio.gather(*(play(agent, each, before_answering=all_open.wait) for each in steps))

    found = [(outcome.final_reward, results[0]) for outcome, results in asyncio.run(all_of_them())]
    assert found == [(n % 2, str(n)) for n in range(64)]


SERVICE = """
import asyncio, shutil, subprocess, sys, tempfile, os

class Folder:
    def __init__(self, parent):
        self.folder = tempfile.mkdtemp(dir=parent)

    async def run(self, command, stdin, seconds, max_bytes):
        env = {"PATH": os.path.dirname(sys.executable) + ":/usr/bin:/bin"}
        how = {"cwd": self.folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": env}
        done = subprocess.run(["bash", "-c", command], input=stdin, **how)
        return done.returncode, done.stdout

    async def close(self):
        shutil.rmtree(self.folder, ignore_errors=True)
"""


def test_a_service_can_take_bubblewraps_place(tmp_path):
    (tmp_path / "service.py").write_text(SERVICE)
    (parent := tmp_path / "folders").mkdir()
    service = {
        "service": f"{tmp_path}/service.py:Folder",
        "options": {"parent": parent},
        "allow_background": True,
    }
    assert [run(*steps, **service)[0].final_reward for steps in ([MEND], [])] == [1, 0] and not [
        *parent.iterdir()
    ]


DISCONNECTING = """
class Disconnecting(Folder):
    async def run(self, command, stdin, seconds, max_bytes):
        if "tar -c" in command:
            raise ConnectionResetError("the service has gone")
        return await super().run(command, stdin, seconds, max_bytes)
"""


def test_a_service_that_fails_while_the_files_are_collected_gives_no_reward_of_0(tmp_path):
    (tmp_path / "disconnecting.py").write_text(SERVICE + DISCONNECTING)
    service = f"{tmp_path}/disconnecting.py:Disconnecting"
    agent = shipped(service=service, options={"parent": tmp_path}, allow_background=True)
    outcome, _ = asyncio.run(play(agent, [MEND]))
    assert "the service has gone" in outcome.error and not outcome.reply_failed
    assert outcome.final_reward is None and not outcome.counts["violations"]


@pytest.mark.parametrize("files", [{"../a": ""}, {"/a": ""}, {"a": 1}, ["a"], "{"])
def test_bad_files_are_refused_with_their_row(files):
    with pytest.raises(InputError, match="line 1: 'files' "):
        check_agents([AgentSettings(workspace={})], [[dataclasses.replace(TASK, row={"files": files})]])
