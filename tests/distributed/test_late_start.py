"""A Ray node crashes if its agent takes 15 s to start, as on a busy machine. It is then started again."""

import os
import sys

from tests.helpers import run_command

LATE_ONCE = """
import pathlib, sys, time
mark = pathlib.Path(__file__).with_name("agent")
if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv[1:3]) and not mark.exists():
    mark.touch()
    time.sleep(20)
"""
USING = """
import psutil
from rlhf.cluster.ray.connection import connect
with connect():
    import ray
    print(ray.get(ray.remote(lambda: "alive").remote()))
    print(sum(each.name() == "gcs_server" for each in psutil.Process().children()))
"""


def test_our_ray_outlives_an_agent_that_is_late_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LATE_ONCE)
    path = f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    result = run_command([sys.executable, "-c", USING], env=os.environ | {"PYTHONPATH": path})
    assert (tmp_path / "agent").exists()
    assert (result.returncode, result.stdout.split()[-2:]) == (0, ["alive", "1"]), (
        result.stdout + result.stderr
    )
