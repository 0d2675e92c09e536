"""The files that start a cluster. No Ray starts here: a stand-in reports how it was called."""

import json
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.helpers import need, run_command

ROOT = Path(__file__).parents[2]
TOKEN = "a-token-for-this-test"
ROLES = [["head"], ["worker", "127.0.0.1:6379"]]


@pytest.fixture
def hosts(tmp_path):
    ray = tmp_path / "ray"
    ray.write_text(
        f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))\n"
    )
    ray.chmod(0o755)
    (tmp_path / "home").mkdir()
    base = {"PATH": f"{tmp_path}:{os.defpath}", "HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}

    def run(*arguments, **variables):
        return run_command([ROOT / "launch/hosts.sh", *arguments], env=base | variables, cwd=tmp_path)

    return run


@pytest.mark.parametrize("script", ["hosts.sh", "slurm.sbatch"])
def test_scripts_pass_shellcheck(script):
    need(shutil.which("shellcheck"), "needs shellcheck")
    checked = run_command(["shellcheck", ROOT / "launch" / script])
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    "variables",
    [{}, {"RAY_AUTH_TOKEN": ""}, {"RAY_AUTH_TOKEN_PATH": "missing"}, {"RAY_AUTH_TOKEN_PATH": "empty"}],
)
def test_no_node_starts_without_a_token(hosts, tmp_path, role, variables):
    (tmp_path / "empty").touch()
    ended = hosts(*role, **variables)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert "RAY_AUTH_TOKEN_PATH" in ended.stderr


@pytest.mark.parametrize("role", ROLES)
def test_a_node_wants_the_token_and_never_shows_it(hosts, role):
    ended = hosts(*role, '--resources={"a": 1}', RAY_AUTH_TOKEN=TOKEN, RAY_AUTH_MODE="disabled")
    arguments, environment = json.loads(ended.stdout)
    assert environment["RAY_AUTH_MODE"] == "token"
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert arguments[:2] == ["start", "--block"]
    assert arguments[-2:] == ["--dashboard-host=127.0.0.1", '--resources={"a": 1}']
    assert TOKEN not in " ".join(arguments) + ended.stderr


def test_a_head_reads_the_users_home_and_writes_nothing_there(hosts, tmp_path):
    (tmp_path / "home/.netrc").write_text("mine")
    _, environment = json.loads(hosts("head", RAY_AUTH_TOKEN=TOKEN).stdout)
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").is_file()
    assert Path(environment["HOME"], ".netrc").read_text() == "mine"
    assert [path.name for path in (tmp_path / "home").iterdir()] == [".netrc"]


@pytest.mark.parametrize(
    ("programs", "variables", "warns"),
    [
        ({}, {}, False),
        ({"nvidia-smi": "", "ibv_devinfo": "No IB devices found"}, {}, True),
        ({"nvidia-smi": "", "ibv_devinfo": "state: PORT_DOWN (1)"}, {}, True),
        ({"nvidia-smi": "", "ibv_devinfo": "state: PORT_ACTIVE (4)"}, {}, False),
        ({"nvidia-smi": "", "ibv_devinfo": ""}, {"NCCL_NET": "Socket"}, False),
    ],
)
def test_a_gpu_node_says_when_nccl_may_fall_back_to_tcp(hosts, tmp_path, programs, variables, warns):
    if not programs and shutil.which("nvidia-smi", path=os.defpath):
        pytest.skip("this machine has GPUs")
    for name, output in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)
    ended = hosts(*ROLES[1], RAY_AUTH_TOKEN=TOKEN, **variables)
    assert ended.returncode == 0 and ("NCCL may use TCP" in ended.stderr) == warns


def test_kuberays_workers_have_rdma_until_its_lines_are_deleted():
    def worker(lines):
        _, cluster = yaml.safe_load_all("".join(lines))
        return cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]

    lines = (ROOT / "launch/kuberay.yaml").read_text().splitlines(keepends=True)
    whole, plain = worker(lines), worker(line for line in lines if "# RDMA" not in line)
    assert {"name": "NCCL_NET", "value": "IB"} in whole["env"]
    assert whole["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert any(name.startswith("rdma/") for name in whole["resources"]["limits"])
    assert plain["resources"]["limits"]["nvidia.com/gpu"] == 8
    assert not re.search("NCCL|IPC_LOCK|rdma", json.dumps(plain))


def test_the_cuda_image_holds_rdmas_libraries_and_vllms_kernels():
    steps = re.sub(r"(?m)^#.*", "", (ROOT / "docker/cuda.Dockerfile").read_text())
    assert {"libibverbs1", "ibverbs-providers", "FLASHINFER_NO_DOWNLOAD=1"} <= set(steps.split())
    assert steps.index("pip install") < steps.index("flashinfer download-kernels") < steps.index("USER")


def test_slurm_starts_nodes_only_through_hosts():
    script = (ROOT / "launch/slurm.sbatch").read_text()
    assert "launch/hosts.sh" in script
    assert "ray start" not in script


def test_kuberay_wants_a_token():
    _, cluster = yaml.safe_load_all((ROOT / "launch/kuberay.yaml").read_text())
    assert cluster["spec"]["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['spec']['rayVersion']} " in (ROOT / "docker/cuda.Dockerfile").read_text()


def test_compose_wants_a_token_and_publishes_only_on_loopback():
    for service in yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"].values():
        assert service["environment"]["RAY_AUTH_MODE"] == "token"
        assert service["environment"]["RAY_AUTH_TOKEN"].startswith("${RAY_AUTH_TOKEN:?")
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_images_want_a_token_hold_none_and_do_not_run_as_root(kind):
    text = (ROOT / f"docker/{kind}.Dockerfile").read_text()
    assert "\nENV RAY_AUTH_MODE=token " in text
    assert "RAY_AUTH_TOKEN" not in text
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["1000:1000"]


def test_images_get_every_file_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = [project["project"]["readme"], *wheel["packages"], *wheel["force-include"]]
    assert {f"!{path}" for path in needed} <= set((ROOT / ".dockerignore").read_text().splitlines())
