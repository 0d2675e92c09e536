"""A head that somebody else started: authentication is off, and Ray leaves CUDA_VISIBLE_DEVICES alone."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.distributed.hosts import Host, need_hosts, wait_for
from tests.distributed.test_two_hosts import DASHBOARD, SEATING, Cluster
from tests.helpers import read_lines, rlhf_command, run_command

GPUS = ["8", "9", "10", "11"]  # Ray takes them on trust


@pytest.fixture(scope="module")
def cluster(model_folder):
    """On the loopback of a network of its own, so nobody else can reach it."""
    need_hosts()
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        closing(Host("127.0.0.1", Path(folder, "head"), token="")) as head,
    ):
        (head.tmp / "home/ray_bootstrap_config.yaml").write_text("{}\n")
        del head.environment["RAY_AUTH_TOKEN"]
        head.environment |= {
            "RAY_AUTH_MODE": "disabled",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "CUDA_VISIBLE_DEVICES": ",".join(GPUS),
            "PYTHONUNBUFFERED": "1",
        }
        sizes = "--num-cpus=2", f"--num-gpus={len(GPUS)}", "--object-store-memory=100000000"
        command = head.inside("ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", *sizes)
        with head.log.open("w") as log:
            head._ray = subprocess.Popen(command, env=head.environment, stdout=log, stderr=log)
        wait_for(lambda: "block forever" in head.log.read_text() or head._ray.poll(), head.log.read_text)
        assert head._ray.poll() is None, head.log.read_text()
        shutil.copytree(model_folder(), Path(folder, "shared/model"))
        yield Cluster(head, head, Path(folder, "shared"))


def test_a_job_is_submitted_and_followed_with_no_token_or_with_a_needless_one(cluster, recipe, tmp_path):
    def ask(*arguments):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
        command = cluster.head.on_its_network(*rlhf_command(*arguments, "--address", DASHBOARD))
        result = run_command(command, env=environment | {"HOME": str(tmp_path)}, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    paths = f"model={cluster.shared / 'model'}", f"output_dir={cluster.shared / 'run'}"
    submitted = ask("submit", recipe, *paths, "rollout.one_copy=true", "train.steps=1", "--no-check")
    job = re.search(r"Submitted (\S+)", submitted.stderr)[1]
    assert "each step" in submitted.stdout and submitted.stdout.endswith(f"{job}: succeeded.\n")
    assert read_lines(cluster.shared / "run/metrics.jsonl")[-1]["step"] == 1
    assert "authentication off" not in submitted.stderr

    (tmp_path / ".ray").mkdir(exist_ok=True)
    (tmp_path / ".ray/auth_token").write_text("left-by-another-ray")
    followed = ask("status", job, "--follow")
    assert followed.stdout == submitted.stdout and "has authentication off" in followed.stderr


def test_pools_get_their_own_gpus_of_those_that_the_node_was_given(cluster):
    output = cluster.run_on_head(SEATING)
    learners, generator, apart = re.findall(r"^gpus (.*)", output, re.MULTILINE) or pytest.fail(output)
    assert learners.split() == generator.split(",") == sorted(learners.split(), key=int)
    assert len({*learners.split(), apart} & {*GPUS}) == 3
