"""The fork server. Each program here is an `rlhf.py`, which `python -m` finds first in its own folder."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.helpers import rlhf_command, run_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server runs only on Linux")

LOOKING = """
import json, os, sys
seen = [sys.argv, sys.path, os.getcwd(), os.environ["MARK"], "HOME" in os.environ, input(), __name__]
print(json.dumps(["torch" in sys.modules, seen]))
sys.exit("a complaint")
"""
WAITING = """
import os, signal, sys, time
signal.signal(signal.SIGINT, lambda *_: sys.exit(7))
print(os.getpid(), "torch" in sys.modules, flush=True)
time.sleep(600)
"""


def test_a_fork_sees_what_a_new_interpreter_sees(tmp_path):
    (tmp_path / "rlhf.py").write_text(LOOKING)
    environment = {name: value for name, value in os.environ.items() if name != "HOME"} | {"MARK": "here"}
    results = [
        run_command(rlhf_command("a", "b c"), input="typed\n", cwd=tmp_path, env=environment | more)
        for more in ({}, {"HF_READ_AT_IMPORT": "1"})
    ]
    assert [(each.returncode, each.stderr) for each in results] == [(1, "a complaint\n")] * 2
    (is_warm, forked), (is_other_warm, new) = (json.loads(each.stdout) for each in results)
    assert is_warm and not is_other_warm and forked == new


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 7), ("SIGTERM", -15), ("SIGKILL", -9)])
@pytest.mark.parametrize("victim", ["stand-in", "fork"])
def test_a_signal_to_either_ends_both(tmp_path, victim, name, status):
    (tmp_path / "rlhf.py").write_text(WAITING)
    with subprocess.Popen(rlhf_command(), cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        pid, is_warm = process.stdout.readline().split()
        fork = psutil.Process(int(pid))
        (fork if victim == "fork" else process).send_signal(signal.Signals[name])
        assert is_warm == "True" and process.wait(60) == status
        fork.wait(60)
