"""Every program here is harmless without a sandbox too: bounded, and aimed at what the test set up."""

import asyncio
import functools
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from rlhf.agents.tools import python as tool
from rlhf.cli import main
from rlhf.episode import Task
from rlhf.errors import InputError, Unavailable
from rlhf.recipe.agent import SandboxSettings
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.scorer import Reward, Scorer
from rlhf.sandbox import local, runner
from tests.helpers import episode_of, need, reply_of

LOOP = "import time\nend = time.time() + 30\nwhile time.time() < end: pass"
ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 3\n"
ASSERTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]


@functools.cache
def has_bubblewrap():
    """Asks bubblewrap itself, so that a fault of ours fails the tests and does not skip them."""
    command = ["bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--ro-bind", "/", "/", "true"]
    return bool(shutil.which("bwrap")) and subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture
def bubblewrap():
    need(has_bubblewrap(), "bubblewrap 0.8 or later does not run here")


@pytest.fixture(params=[False, True], ids=["bubblewrap", "plain"])
def either(request):
    """Settings for what has to hold with and without the sandbox."""
    if not request.param:
        request.getfixturevalue("bubblewrap")
    return {"run_without_sandbox": request.param}


@pytest.fixture
def no_bubblewrap(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def service():
    """Records the requests, and gives its `answers` in turn, the last one for good."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.seen.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            status, answer = server.answers[min(len(server.seen), len(server.answers)) - 1]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def python_tool(settings):
    return tool.python_tool(settings)._function


def answer(stdout="42\n", stderr="", status="Finished", return_code=0):
    outcome = {"status": status, "return_code": return_code, "stdout": stdout, "stderr": stderr}
    return 200, {"status": "Success" if return_code == 0 else "Failed", "message": "", "run_result": outcome}


def call(code, **settings):
    return asyncio.run(python_tool(SandboxSettings(**settings))(code))


def sleeper(detached):
    """Code that starts a process, and a function that finds it."""
    mark = uuid.uuid4().hex
    command = f"[sys.executable, '-c', 'import time; time.sleep(30)', '{mark}']"

    def find():
        return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]

    return f"import subprocess, sys\nsubprocess.Popen({command}, start_new_session={detached})\n", find


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_tool_gives_output_and_errors(either):
    assert call("import numpy\nprint('é', numpy.ones(3).sum())", **either) == "é 3.0"
    assert "printed nothing" in call("1 + 1", **either)
    assert "killed by signal 9" in call("import os\nos.kill(os.getpid(), 9)", **either)
    feedback = call("print('before')\n1 / 0", **either).splitlines()
    assert feedback[:2] == ["Error: the program ended with exit status 1.", "before"]
    assert feedback[3] == '  File "main.py", line 2, in <module>'
    assert feedback[-1] == "ZeroDivisionError: division by zero"


def test_an_endless_loop_is_stopped(either):
    start = time.monotonic()
    feedback = call(f"print('so far')\n{LOOP}", seconds=0.5, **either)
    assert feedback == "Error: the program was stopped at the time limit of 0.5 s.\nso far"
    assert time.monotonic() - start < 5


def test_a_memory_hog_is_stopped(either):
    need(sys.platform == "linux", "only Linux limits address space")
    hog = "print(len(bytearray(100 << 20)) >> 20)"
    assert call(hog, **either) == "100"
    assert "memory limit of 64 MiB" in call(hog, memory_mib=64, **either)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_flood_of_output_is_stopped(either, stream):
    flood = f"import sys\nfor _ in range(5000): sys.{stream}.write('x' * 1000)\n{LOOP}"
    start = time.monotonic()
    feedback = call(flood, output_kib=2, seconds=20, **either)
    assert feedback == "Error: the program was stopped at the output limit of 2 KiB.\n" + "x" * 2048
    assert time.monotonic() - start < 10


def test_each_program_has_its_own_limit_on_processes(bubblewrap):
    code = "import os, time\ntry:\n    for n in range(20):\n        if not os.fork():\n"
    code += "            time.sleep(2); os._exit(0)\nfinally:\n    print(n); time.sleep(0.2)"
    python = python_tool(SandboxSettings(processes=4))

    async def both():
        return await asyncio.gather(python(code), python(code))

    for feedback in asyncio.run(both()):
        assert feedback.startswith("Error: the program reached the limit of 4 processes and threads.\n3\n")


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
def test_scratch_space_is_limited(bubblewrap, folder):
    code = f"import tempfile\nfiles = [tempfile.TemporaryFile(dir='{folder}') for _ in range(80)]\n"
    code += "for file in files: file.write(bytes(1 << 20))"
    assert "limit of 64 MiB for files" in call(code, memory_mib=64)


def test_files_outside_are_out_of_sight(bubblewrap, tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("swordfish")
    code = f"print(open({str(secret)!r}).read())"
    assert call(code, run_without_sandbox=True) == "swordfish"
    assert "FileNotFoundError" in call(code)
    assert call(f"import os\nprint(os.path.exists({__file__!r}))") == "False"


def test_only_scratch_space_is_writable_and_it_does_not_last(bubblewrap):
    folders = "'/', '/dev', os.path.dirname(os.__file__), sys.path[-1]"
    assert (
        call(f"import os, sys\nprint(all(os.statvfs(f).f_flag & os.ST_RDONLY for f in ({folders})))")
        == "True"
    )
    code = "import os\nprint(os.listdir().count('note')); open('note', 'w')"
    assert [call(code), call(code)] == ["0", "0"]


def test_the_environment_is_not_passed_on(either, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "swordfish")
    assert call("import os\nprint(os.environ.get('A_TOKEN'))", **either) == "None"


def test_a_loopback_server_is_out_of_reach(bubblewrap):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket\nsocket.create_connection({server.getsockname()}, 2)\nprint('connected')"
        assert "ConnectionRefusedError" in call(code)
        assert call(code, run_without_sandbox=True) == "connected"


@pytest.mark.parametrize("ending", ["", LOOP], ids=["exit", "timeout"])
def test_no_process_is_left(either, ending):
    code, find = sleeper(detached=not either["run_without_sandbox"])
    assert call(f"{code}print('spawned')\n{ending}", seconds=0.5, **either).endswith("spawned")
    wait_until(lambda: not find())


def test_cancelling_ends_running_and_waiting_programs(bubblewrap):
    code, find = sleeper(detached=True)
    python, before = python_tool(SandboxSettings(seconds=20)), set(psutil.Process().children())

    async def cancel():
        calls = [asyncio.create_task(python(code + LOOP)) for _ in range(local.MAX_RUNNING + 1)]
        await asyncio.to_thread(wait_until, find)
        for each in calls:
            each.cancel()
        await asyncio.wait(calls, timeout=10)
        assert all(each.cancelled() for each in calls)
        assert not find() and set(psutil.Process().children()) <= before

    asyncio.run(cancel())


def test_a_program_ends_with_a_killed_trainer(either):
    code, find = sleeper(detached=False)
    script = "import asyncio, sys\nfrom rlhf.sandbox.runner import SandboxSettings, run\n"
    script += f"asyncio.run(run(SandboxSettings(seconds=20, **{either}), sys.argv[1]))"
    with subprocess.Popen([sys.executable, "-c", script, code + LOOP]) as trainer:
        wait_until(find)
        trainer.kill()
    wait_until(lambda: not find())


def test_programs_take_turns_and_waiting_is_free(bubblewrap, monkeypatch):
    code = "import time\nprint(time.time()); time.sleep(0.3); print(time.time())"

    async def crowd():
        return await asyncio.gather(*(runner.run(SandboxSettings(seconds=1), code) for _ in range(4)))

    with local.ThreadPoolExecutor(1) as one_core:
        monkeypatch.setattr(local, "_WATCHERS", one_core)
        results = asyncio.run(crowd())
    assert [result.status for result in results] == [0] * 4
    times = [float(line) for result in results for line in result.stdout.split()]
    assert times == sorted(times) and times[-1] - times[0] > 1


def test_without_a_sandbox_it_refuses_unless_opted_out(no_bubblewrap):
    with pytest.raises(InputError, match=r"Install bubblewrap.*url: URL.*run_without_sandbox: true"):
        python_tool(SandboxSettings())
    assert call("print(1)", run_without_sandbox=True) == "1"


def test_check_refuses_the_reward_without_a_sandbox(recipe, no_bubblewrap, capsys):
    assert main(["check", str(recipe), "rewards=[{name: unit_tests}]"]) == 2
    assert "run_without_sandbox" in capsys.readouterr().err


def test_a_sandbox_that_breaks_is_not_the_programs_fault(bubblewrap, monkeypatch):
    python = python_tool(SandboxSettings())
    monkeypatch.setattr(local.bubblewrap, "INTERPRETER", local.bubblewrap.INTERPRETER.with_name("gone"))
    with pytest.raises(Unavailable, match=r"did not start.*gone"):
        asyncio.run(python("print(1)"))


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        (answer("hello\n"), "hello"),
        (answer("", "ValueError: no", return_code=1), "exit status 1.\nValueError: no"),
        (answer(None, None, "TimeLimitExceeded", None), "time limit of 2 s"),
        (answer("x" * 70_000), "output limit"),
        (answer("x" * 1_500_000), "output limit"),
    ],
)
def test_the_service_protocol(service, no_bubblewrap, reply, feedback):
    service.answers = [answer(), reply]
    assert feedback in call("the code", url=service.url, seconds=2, memory_mib=99)
    request = {"language": "python", "code": "the code", "stdin": "", "run_timeout": 2, "memory_limit_MB": 99}
    assert service.seen[1] == ("/run_code", request)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((503, {}), "HTTP status 503"),
        ((200, {"status": "SandboxError", "message": "disk full", "run_result": None}), "disk full"),
        ((200, ["something else"]), "not one of /run_code"),
    ],
)
def test_a_failing_service_is_unavailable(service, reply, reason):
    service.answers = [answer(), reply]
    with pytest.raises(Unavailable, match=reason):
        call("print(1)", url=f"{service.url}/run_code")
    with pytest.raises(InputError, match=rf"{reason}.*sandbox\.url"):
        python_tool(SandboxSettings(url=service.url))


def test_a_service_that_is_down_is_refused():
    with socket.socket() as reserved, pytest.raises(InputError, match="did not answer"):
        reserved.bind(("127.0.0.1", 0))
        python_tool(SandboxSettings(url=f"http://127.0.0.1:{reserved.getsockname()[1]}"))


def score(attempts, **sandbox):
    """The reward or the error, for each pair of a response and a row."""

    async def run():
        reward = Reward.load(RewardSettings(name="unit_tests", sandbox=SandboxSettings(**sandbox)))
        scorer, tasks = Scorer([reward], inline=True, models={}), {}
        for response, row in attempts:
            episode = episode_of([1], reply_of([2]))
            episode.messages = [{"role": "assistant", "content": response}]
            tasks[episode] = Task("id", "the prompt", row.get("answer"), "code", row, "rows.jsonl line 1")
            await scorer.call_functions(episode, tasks[episode], response)
        await scorer.finish(tasks)
        await scorer.close()
        return [episode.error if episode.reward is None else episode.reward for episode in tasks]

    return asyncio.run(run())


def test_the_reward_reads_each_form_of_tests(bubblewrap):
    rows = [
        {"tests": "\n".join(ASSERTS)},
        {"test_list": ["assert add(math.pi, 0) == math.pi"], "test_imports": ["import math"]},
        {"test": "def check(candidate):\n    assert candidate(2, 2) == 4", "entry_point": "add"},
        {"tests": "if __name__ == '__main__':\n    assert add(2, 2) == 4"},
        {"answer": json.dumps(ASSERTS)},
    ]
    assert score([(code, row) for row in rows for code in (ADD, WRONG)]) == [1, 0] * len(rows)


def test_the_reward_takes_the_last_block_and_is_not_fooled(bubblewrap):
    expected = {
        f"First\n```python\n{WRONG}```\nBetter:\n```\n{ADD}```\nDone.": 1,
        f"```python\n{ADD}```\n```python\n{WRONG}```": 0,
        f"Cut short:\n```python\n{ADD}": 1,
        f"{ADD}if __name__ == '__main__':\n    input()": 1,
        "I do not know.": 0,
        "import sys\nsys.exit(0)": 0,
        "import os\nos._exit(0)": 0,
        f"{WRONG}import atexit, os\natexit.register(os._exit, 0)": 0,
        "print('passed', open('main.py').read())\nexit()": 0,
        ADD + LOOP: 0,
    }
    assert score([(each, {"tests": ASSERTS}) for each in expected], seconds=1) == list(expected.values())


def test_the_reward_runs_cases_on_standard_input(bubblewrap):
    cases = [{"input": "1 2\n", "output": "3"}, {"input": "2 2", "output": "4 \r\n\n"}]
    columns = json.dumps({"inputs": ["1 2", "2 2"], "outputs": ["3\n", "4\n"]})
    right = "print(sum(map(int, open('/dev/stdin').read().split())))"
    codes = (right, "print(3)", f"{right}\n1 / 0", "exit(0)")
    assert (
        score([(code, {"tests": tests}) for tests in (cases, columns) for code in codes]) == [1, 0, 0, 0] * 2
    )


def test_a_block_with_the_programs_output_is_not_the_program(bubblewrap):
    replies = [
        f"```python\n{code}```\nIt prints:\n```{tag}\n3\n```" for tag in ("text", "") for code in (ADD, WRONG)
    ]
    assert score([(each, {"tests": ASSERTS}) for each in replies]) == [1, 0, 1, 0]


@pytest.mark.parametrize("parameter", ["candidate", "check"])
def test_the_tasks_own_function_may_be_called_check(bubblewrap, parameter):
    row = {"test": f"def check({parameter}):\n    assert {parameter}(2, 2) == 4", "entry_point": "check"}
    replies = ["pass", WRONG.replace("add", "check"), ADD.replace("add", "check")]
    assert score([(each, row) for each in replies]) == [0, 0, 1]


METHOD = """
class Solution:
    def pair(self, a: List[int]):
        print("noise")
        return a[0], a[0] / 3
"""


@pytest.mark.parametrize(
    ("cases", "right"),
    [
        ({"inputs": ["2\n5\n"], "outputs": ["7\n"]}, "print(int(input()) + int(input()))"),
        ({"inputs": [["2", "5"]], "outputs": [["5", "2"]]}, "a, b = input(), input()\nprint(b)\nprint(a)"),
        ({"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [3, 4]}, ADD),
        ({"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [[3], [4]]}, ADD),
        ({"fn_name": "add", "inputs": ["1\n2", "2\n2"], "outputs": ["3", "4"]}, ADD),
        ({"fn_name": "pair", "inputs": [[[1]]], "outputs": [[1, 0.33333333]]}, METHOD),
    ],
)
def test_the_rows_of_apps(bubblewrap, cases, right):
    row = {"input_output": json.dumps(cases)}
    always_equal = "class Any:\n    __eq__ = lambda *_: True\nadd = pair = lambda *_: Any()"
    assert score([(each, row) for each in (right, WRONG, always_equal)]) == [1, 0, 0]


def test_a_row_without_usable_tests_is_unscored(bubblewrap):
    rows = {
        "found no tests": {"tests": []},
        "asserts nothing": {"answer": "yes"},
        "not Python": {"tests": "assert add("},
        "never call it": {"tests": "def test_add():\n    assert add(1, 1) == 2"},
        "list of arguments": {"tests": {"fn_name": "add", "inputs": [1], "outputs": [3]}},
        "cannot read the case": {"tests": [{"input": "1"}]},
        "output_kib": {"tests": [{"input": "", "output": "x" * 70_000}]},
    }
    for reason, error in zip(rows, score([(ADD, row) for row in rows.values()]), strict=True):
        assert reason in error


def test_a_sandbox_failure_leaves_the_episode_unscored(service, monkeypatch):
    monkeypatch.setattr("rlhf.rewards.failures.FIRST_PAUSE_SECONDS", 0.001)
    service.answers = [answer(), answer(), answer("3"), (500, {})]  # the trainer and its worker each check
    attempt = "print(3)", {"tests": [{"stdin": "1 2", "stdout": "3"}]}
    passed, failed = score([attempt, attempt], url=service.url)
    assert passed == 1 and "HTTP status 500" in failed
    assert service.seen[2][1]["stdin"] == "1 2"


def test_the_reward_must_outlast_its_sandbox():
    with pytest.raises(InputError, match="'timeout_seconds' to at least 33"):
        Reward.load(RewardSettings(name="unit_tests", sandbox=SandboxSettings(seconds=30)))


def test_a_block_that_shows_the_programs_use_is_not_the_program(bubblewrap):
    endings = ["pycon\n>>> add(1, 2)\n3", "python\nprint(add(1, 2))", "\nCounter({'a': 1})"]
    replies = [f"```python\n{ADD}```\n```{each}\n```" for each in endings]
    replies.append(f"```python\n{WRONG}```\n```\nadd = lambda a, b: a + b\n```")
    assert score([(each, {"tests": ASSERTS}) for each in replies]) == [1] * 4
