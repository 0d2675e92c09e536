"""Hosts on one machine. Each has its own network, processes and /tmp, and no route to anywhere else."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rlhf.cluster.ray.connection import LATE_START, START_ATTEMPTS
from tests.helpers import need, run_command

PROJECT = Path(__file__).parents[2]
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
# For a busy machine, where a head would go on without its dashboard and actors would get hardly any time.
_PATIENT = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "240",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "240",
    "RAY_worker_niceness": "0",
}


def need_hosts():
    usable = os.geteuid() == 0 and all(map(shutil.which, ("unshare", "nsenter", "ip")))
    need(usable and run_command([*_UNSHARE, "true"]).returncode == 0, "needs root, unshare, nsenter and ip")


def wait_for(condition, explain, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return found


def descendants_in(namespace):
    """Our own living descendants that have their ids in that namespace."""
    for each in psutil.Process().children(recursive=True):
        with suppress(OSError, psutil.NoSuchProcess):
            if (
                Path(f"/proc/{each.pid}/ns/pid").readlink() == namespace
                and each.status() != psutil.STATUS_ZOMBIE
            ):
                yield each


class Host:
    def __init__(self, address, folder, token):
        self.address, self.tmp, self.log = address, folder / "tmp", folder / "ray.log"
        (self.tmp / "home").mkdir(parents=True)
        self.environment = {
            name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"
        } | {
            "HOME": "/tmp/home",
            "TMPDIR": "/tmp",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
        }
        mounts = []
        for installed in sorted({PROJECT, Path(sys.prefix), Path(sys.base_prefix)}):
            if installed.is_relative_to("/tmp"):  # it has to stay in view
                (twin := self.tmp / installed.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
                mounts.append(["mount", "--bind", str(installed), str(twin)])
        steps = [*mounts, ["mount", "--rbind", str(self.tmp), "/tmp"], ["ip", "link", "set", "lo", "up"]]
        # Every process of the host ends with this one, which waits on a pipe from us.
        script = " && ".join(map(shlex.join, steps)) + " && echo up && read -r _"
        self._first = subprocess.Popen(
            [*_UNSHARE, "bash", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._first.stdout.readline() == b"up\n"
        self.pid, self._ray = psutil.Process(self._first.pid).children()[0].pid, None

    def inside(self, *command):
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--pid", *map(str, command)]

    def on_its_network(self, *command):
        """As from a laptop with a tunnel to this host."""
        return ["nsenter", f"--target={self.pid}", "--net", *map(str, command)]

    def plug_in(self, other):
        ends = ["wire", "netns", self.pid, "type", "veth", "peer", "name", "wire", "netns", other.pid]
        subprocess.run(self.on_its_network("ip", "link", "add", *ends), check=True)
        for host in (self, other):
            for step in (f"address add {host.address}/24 dev wire", "link set wire up"):
                subprocess.run(host.on_its_network("ip", *step.split()), check=True)

    def start_ray(self, *arguments, **variables):
        options = [f"--node-ip-address={self.address}", "--object-store-memory=100000000"]
        command = self.inside(PROJECT / "launch/hosts.sh", *arguments, *options)
        environment = self.environment | _PATIENT | variables | {"PYTHONUNBUFFERED": "1"}
        for _ in range(START_ATTEMPTS):
            with self.log.open("w") as log:
                self._ray = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            wait_for(lambda: "block forever" in self.log.read_text() or self._ray.poll(), self.log.read_text)
            if LATE_START not in self.log.read_text():
                break
        assert self._ray.poll() is None, self.log.read_text()

    def lose_power(self):
        """The wire goes first, so that nobody is told. The host then comes back with no processes."""
        subprocess.run(self.on_its_network("ip", "link", "set", "wire", "down"), check=True)
        namespace = Path(f"/proc/{self.pid}/ns/pid").readlink()
        while victims := [each for each in descendants_in(namespace) if each.pid != self.pid]:
            for each in victims:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        self._ray.wait(60)
        subprocess.run(self.on_its_network("ip", "link", "set", "wire", "up"), check=True)

    def close(self):
        self._first.communicate(b"\n", timeout=60)
        if self._ray is not None:
            self._ray.wait(60)
