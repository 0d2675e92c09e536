"""A head and a worker as launch/hosts.sh starts them, and jobs submitted from a folder that neither sees."""

import os
import re
import secrets
import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

import rlhf
from tests.distributed.hosts import Host, need_hosts, wait_for
from tests.helpers import read_lines, relative_error, rlhf_command, run_command

DASHBOARD = "http://127.0.0.1:8265"
TOKEN = secrets.token_hex(32)


@dataclass
class Cluster:
    head: Host
    worker: Host
    shared: Path  # as a network file system would be

    def ask(self, *arguments, cwd="/", **variables):
        """Returns the exit status, and all that was printed."""
        command = self.head.on_its_network(*rlhf_command(*arguments, "--address", DASHBOARD))
        environment = os.environ | {"RAY_AUTH_TOKEN": TOKEN} | variables
        result = run_command(command, cwd=cwd, env=environment, timeout=600)
        assert "Traceback" not in result.stdout + result.stderr, result.stdout + result.stderr
        return result.returncode, result.stdout + result.stderr

    def submit(self, recipe, name, *arguments, **options):
        paths = f"model={self.shared / 'model'}", f"output_dir={self.shared / name}"
        return self.ask("submit", recipe, *paths, *arguments, **options)

    def run_on_head(self, program, **variables):
        environment = self.head.environment | {"RAY_ADDRESS": f"{self.head.address}:6379"} | variables
        result = run_command(self.head.inside(sys.executable, "-c", program), env=environment)
        return result.stdout + result.stderr


@pytest.fixture(scope="module")
def cluster(model_folder):
    need_hosts()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        head, worker = (
            stack.enter_context(closing(Host(f"192.0.2.{number}", folder / str(number), TOKEN)))
            for number in (1, 2)
        )
        head.plug_in(worker)
        head.start_ray("head", "--num-cpus=2")
        # Ray takes the count of GPUs on trust, which is enough to see who is given which.
        worker.start_ray("worker", f"{head.address}:6379", "--num-cpus=2", "--num-gpus=4")
        shutil.copytree(model_folder(), folder / "shared/model")
        yield Cluster(head, worker, folder / "shared")


REWARD_IN_THREE_FILES = """
import os, pathlib
from counting import share_of

def score(response):
    assert len(os.environ["JUDGE_KEY"]) == 32
    return share_of(pathlib.Path(__file__).with_name("wanted.txt").read_text(), response)
"""


def test_two_zero_3_learners_on_different_hosts_train_as_one_process_does(
    cluster, recipe, tmp_path, monkeypatch
):
    recipe.with_name("reward.py").write_text(REWARD_IN_THREE_FILES)
    recipe.with_name("wanted.txt").write_text("0123456789")
    recipe.with_name("counting.py").write_text(
        "def share_of(wanted, text):\n    return sum(each in wanted for each in text) / max(len(text), 1)\n"
    )
    monkeypatch.setenv("JUDGE_KEY", secret := secrets.token_hex(16))
    (elsewhere := tmp_path / "elsewhere").mkdir()
    settings = ["algorithm=ppo", "train.adam_epsilon=1e-4", "train.steps=3"]
    status, output = cluster.submit(
        "../recipe.yaml",
        "trained",
        *settings,
        "cluster={pools: {main: {cpus: 2, nodes: 2}}, learner: {zero_stage: 3}, generator: {replicas: 2}}",
        *("--env", "JUDGE_KEY", "--include", "../wanted.txt"),
        cwd=elsewhere,
    )
    assert status == 0 and "policy 2 x ZeRO-3" in output and "succeeded" in output, output
    assert re.search(r"policy +runs on 192.0.2.1, 192.0.2.2", output), output
    assert "x1b" not in output and "WebSocket" not in output, output

    runs = cluster.shared / "trained", rlhf.train(recipe, settings, local=True).parent
    assert relative_error(*(load_file(run / "final/adapter_model.safetensors") for run in runs)) < 1e-3
    ours, expected = (read_lines(run / "metrics.jsonl")[1:] for run in runs)
    assert [line["reward/mean"] for line in ours] == [line["reward/mean"] for line in expected]
    assert all(line["policy/logprob_gap"] < 1e-4 for line in ours)

    stored = cluster.run_on_head(
        f"from ray.job_submission import JobSubmissionClient as C; print(C('{DASHBOARD}').list_jobs())",
        RAY_ADDRESS=DASHBOARD,
    )
    assert "RLHF_SEALED" in stored and secret not in stored + output
    assert run_command(["grep", "-rl", "--devices=skip", secret, cluster.shared.parent]).stdout == ""


@pytest.mark.parametrize(("token", "message"), [("0" * 64, "refused the token"), ("", "wants a token")])
def test_a_wrong_token_is_refused(cluster, recipe, token, message):
    status, output = cluster.submit(recipe, "refused", RAY_AUTH_TOKEN=token, HOME=str(recipe.parent))
    assert status == 2 and message in output and output.count("\n") == 1, output
    assert not (cluster.shared / "refused").exists()


def test_a_request_that_can_never_be_met_fails_and_says_why(cluster, recipe):
    status, output = cluster.submit(recipe, "impossible", "cluster.pools.big.gpus=16", "--no-check")
    assert status == 2 and "needs 4 x (4 GPU) for the pool 'big'" in output, output
    assert "1 x (0 GPU, 2 CPU)" in output and "1 x (4 GPU, 2 CPU)" in output


def test_a_second_job_waits_for_the_first_which_saves_when_it_is_stopped(cluster, recipe):
    all_of_it = "cluster={pools: {main: {cpus: 4}}, wait_seconds: 5}", "rollout.one_copy=true", "--no-check"
    status, output = cluster.submit(
        recipe, "first", *all_of_it, "train={steps: 9999, checkpoint_every: 0}", "--detach"
    )
    job = output.split()[0]
    assert status == 0 and f"rlhf stop {job}" in output
    wait_for((cluster.shared / "first/episodes").exists, lambda: cluster.ask("status", job))
    assert cluster.ask("status", job) == (0, f"{job}: running.\n")

    status, output = cluster.submit(recipe, "second", *all_of_it)
    assert status == 1 and "Waiting up to 5 s for other jobs to make room" in output, output
    assert "2 x (2 CPU) for the pool 'main'" in output and "raise cluster.wait_seconds" in output

    assert cluster.ask("stop", job) == (0, f"{job}: stopped.\n")
    assert len(list(cluster.shared.glob("first/checkpoints/*/manifest.json"))) == 1
    status, output = cluster.ask("status", job, "--follow")
    assert status == 143 and "The same command goes on from here" in output, output
    assert cluster.ask("status", "no-such-job")[0] == 2


def test_an_output_dir_that_only_one_host_sees_is_refused_before_training(cluster, recipe):
    on_worker = "cluster.pools.main.resources={'node:192.0.2.2': 0.1}", "cluster.pools.main.cpus=1"
    status, output = cluster.submit(
        recipe, "", *on_worker, "output_dir=/tmp/run", "rollout.one_copy=true", "--no-check"
    )
    assert status == 2 and "cannot see /tmp/run" in output, output


SEATING = """
import asyncio, os
from rlhf.cluster.group import ResourceSpec
from rlhf.training.launch import open_runtime
from rlhf.recipe.cluster import ClusterSettings

async def main(runtime):
    for resources in (ResourceSpec("a", 2), ResourceSpec("a", 1, devices=2), ResourceSpec("b", 1)):
        group = await runtime.start("group", resources, dict)
        gpus = [await one.call(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) for one in group.members]
        print("gpus", *gpus)

cluster = ClusterSettings(pools={"a": {"gpus": 2}, "b": {"gpus": 1}}, learner={"pool": "a"})
with open_runtime(cluster, [], 120, print) as runtime:
    asyncio.run(main(runtime))
"""


def test_roles_in_one_pool_get_the_same_gpus_and_other_pools_get_others(cluster):
    output = cluster.run_on_head(SEATING)
    learners, generator, apart = re.findall(r"^gpus (.*)", output, re.MULTILINE) or pytest.fail(output)
    assert learners.split() == generator.split(",") and len({*learners.split(), apart}) == 3


MISMATCHED = """
import asyncio, ray
from rlhf.cluster.group import ResourceSpec
from rlhf.training.launch import open_runtime
from rlhf.errors import InputError, RunError
from rlhf.recipe.cluster import ClusterSettings
{change}
try:
    with open_runtime(ClusterSettings(), [ResourceSpec()], 120, print) as runtime:
        asyncio.run(runtime.start("group", ResourceSpec(), dict))
except (InputError, RunError) as error:
    print("refused:", error)
"""


def test_other_versions_get_one_message(cluster):
    output = cluster.run_on_head(MISMATCHED.format(change="ray.__version__ = '2.58.0'"))
    assert output.startswith("refused:") and "2.58.0" in output and output.count("\n") == 1, output
    (older := cluster.shared / "older/peft-0.19.0.dist-info").mkdir(parents=True)
    (older / "METADATA").write_text("Name: peft\nVersion: 0.19.0\n")
    output = cluster.run_on_head(MISMATCHED.format(change=""), PYTHONPATH=str(older.parent))
    assert output.startswith("refused:") and "the controller has 0.19.0" in output, output


def test_an_address_where_nothing_answers_gets_one_message(cluster, recipe):
    for address in ("http://192.0.2.2:8265", "http://192.0.2.9:8265"):  # no dashboard, and no host
        command = rlhf_command("submit", recipe, "output_dir=/runs/lost", "--address", address)
        result = run_command(cluster.head.on_its_network(*command))
        assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
        assert f"No Ray dashboard answers at {address}" in result.stderr
