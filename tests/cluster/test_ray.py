"""Whole runs on real Ray, as commands."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

import rlhf
from tests import tiny
from tests.helpers import assert_same_run, need, read_lines, rlhf_command, run_command, write_lines
from tests.tiny_vision import picture

SLOW_REWARD = """
import os, pathlib, time
def score(response):
    steps = pathlib.Path(__file__).parent.glob("run/episodes/*")
    if len(list(steps)) >= int(os.environ.get("HOLD_AFTER_STEP", 99)):
        pathlib.Path(__file__).with_name("held").touch()
        time.sleep(60)
    return sum(map(str.isdigit, response))
"""


def start_and_hold(recipe, step, *overrides):
    """Starts a run, and returns it with all its processes once it waits in the rollout after `step`."""
    held, deadline = recipe.with_name("held"), time.monotonic() + 240
    held.unlink(missing_ok=True)
    process = subprocess.Popen(
        rlhf_command("train", recipe, "eval.every=0", *overrides),
        env=os.environ | {"HOLD_AFTER_STEP": str(step)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    while not held.exists():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(process.communicate()[0])
        time.sleep(0.1)
    return process, psutil.Process(process.pid).children(recursive=True)


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


@pytest.mark.usefixtures("new_interpreters")
def test_ctrl_c_and_a_kill_leave_no_processes_and_a_run_that_ends_as_a_local_one(recipe, tmp_path):
    recipe.with_name("reward.py").write_text(SLOW_REWARD)
    expected = rlhf.train(recipe, [f"output_dir={tmp_path / 'unbroken'}", "eval.every=0"], local=True).parent

    process, family = start_and_hold(recipe, 1, "tracking.wandb=offline")
    assert sum("ray::Host" in " ".join(member.cmdline()) for member in alive(family)) == 2
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    process.wait(120)
    assert alive(family) == []
    output = process.communicate()[0]
    assert process.returncode == 130 and "Traceback" not in output, output
    assert (tmp_path / "run/checkpoints/step-000001/manifest.json").exists()

    process, family = start_and_hold(recipe, 3, "rewards.0.timeout_seconds=5")
    process.kill()
    deadline = time.monotonic() + 90
    while alive(family) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert alive(family) == []
    process.communicate()

    result = run_command(rlhf_command("train", recipe, "eval.every=0"))
    assert result.returncode == 0 and "step-000002" in result.stdout, result.stdout + result.stderr
    assert_same_run(tmp_path / "run", expected)


def test_roles_in_actors_of_their_own_end_as_in_one_process(recipe, tmp_path, offline):
    judge = tiny.save_classifier(tmp_path / "judge", "bert", num_labels=1)
    rewards = f"rewards=[{{model: {offline('reward_model')}}}, {{model: {judge}}}]"
    settings = ["algorithm=ppo", "critic.placement=separate", "rollout.one_copy=true", rewards]
    expected = rlhf.train(recipe, [*settings, f"output_dir={tmp_path / 'local'}"], local=True).parent
    result = run_command(rlhf_command("train", recipe, *settings))
    assert result.returncode == 0 and result.stdout.count(" holds ") == 3, result.stdout + result.stderr
    assert_same_run(tmp_path / "run", expected)


def isolated(command):
    """In a network namespace with one address of its own and no route out."""
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    usable = (
        all(map(shutil.which, ("unshare", "ip", "strace")))
        and run_command([*unshare, "true"]).returncode == 0
    )
    need(usable, "needs unshare, ip, strace and the right to make a network namespace")
    setup = (
        "ip link set lo up && ip link add near type veth peer name far && ip link set far up"
        ' && ip address add 192.0.2.1/32 dev near && ip link set near up && exec "$@"'
    )
    return [*unshare, "sh", "-c", setup, "sh", *map(str, command)]


# Plays another user of the machine, who finds the run's Ray and tries it with a token of their own.
NEIGHBOUR_REWARD = """
import json, os, pathlib, re, subprocess, sys, psutil
import ray  # a user's code may import it before the run starts it

def score(response):
    report = pathlib.Path(__file__).with_name("neighbour.json")
    if not report.exists():
        family = psutil.Process().parent().children(recursive=True)
        address = re.search(r"--gcs-address=(\\S+)", " ".join(" ".join(p.cmdline()) for p in family))[1]
        program = f"import ray; ray._raylet.GcsClient(address='{address}').internal_kv_keys(b'', None, 20)"
        command = [sys.executable, "-c", program]
        environments = {"owner": {}, "stranger": {"RAY_AUTH_TOKEN": "0" * 64}}
        tries = {
            who: subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
            for who, env in environments.items()
        }
        report.write_text(json.dumps({who: [done.returncode, done.stderr] for who, done in tries.items()}))
    return len(response)
"""


@pytest.mark.usefixtures("new_interpreters")
def test_our_ray_calls_nobody_and_lets_nobody_in(recipe, tmp_path):
    recipe.with_name("reward.py").write_text(NEIGHBOUR_REWARD)
    trace, home = tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto,sendmmsg", "-o", trace]
    run = rlhf_command(
        "train", recipe, "train.steps=1", "tracking.wandb=auto", "rewards.0.timeout_seconds=200"
    )
    # Without the variables that keep the other tests quiet: the product has to see to it itself.
    quieting = ("RAY_", "DO_NOT_TRACK", "WANDB_MODE", "WANDB_ERROR", "WANDB_API", "NETRC")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(quieting)}
    result = run_command(isolated([*strace, *run]), env=environment | {"HOME": str(home)})
    assert result.returncode == 0, result.stdout + result.stderr

    calls = [line for line in trace.read_text().splitlines() if "AF_INET" in line]
    addresses = {re.search(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)[1] for line in calls}
    assert "127.0.0.1" in addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not [line for line in calls if "htons(53)" in line]
    tries = json.loads((tmp_path / "neighbour.json").read_text())
    assert tries["owner"][0] == 0 and tries["stranger"][0] != 0 and "auth" in tries["stranger"][1].lower(), (
        tries
    )
    assert list(home.rglob("*ray*")) == []


JOINING = """
import os, sys, subprocess
from rlhf.cluster.ray.connection import connect
with connect():
    import ray
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    status = subprocess.run(sys.argv[1:], env=environment).returncode
    print("actors:", len(ray._private.state.actors()), "then", ray.get(ray.remote(lambda: "alive").remote()))
sys.exit(status)
"""


def test_ray_address_names_a_ray_that_is_used_and_left_running(recipe, tmp_path):
    result = run_command([sys.executable, "-c", JOINING, *rlhf_command("train", recipe, "train.steps=1")])
    assert result.returncode == 0 and "actors: 2 then alive" in result.stdout, result.stdout + result.stderr
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["policy/logprob_gap"] < 1e-4


FAILING = """
import asyncio, os, time
from rlhf.training.launch import open_runtime
from rlhf.cluster.group import ResourceSpec
from rlhf.errors import InputError, RunError
from rlhf.recipe.cluster import ClusterSettings

class Role:
    def refuse(self): raise InputError("a mistake")
    def crash(self): return 1 / 0
    def die(self): os._exit(1)
    async def hang(self): await asyncio.sleep(600)
    def look(self):
        import torch
        return os.environ["HOME"], torch.get_num_threads(), os.nice(0)

async def main(runtime):
    group = await runtime.start("role", ResourceSpec(), Role)
    print(await group.call(Role.look) == Role().look())
    for method in (Role.refuse, Role.crash, Role.hang, Role.die):
        group.timeout_seconds = 1 if method is Role.hang else 60
        try:
            await group.call(method)
        except (InputError, RunError) as error:
            print(type(error).__name__, error)

with open_runtime(ClusterSettings(), [ResourceSpec()], 120, print) as runtime:
    asyncio.run(main(runtime))
"""


@pytest.mark.usefixtures("new_interpreters")
def test_actors_have_the_real_home_and_all_cores_and_their_failures_are_named():
    result = run_command([sys.executable, "-c", FAILING], env=os.environ | {"OMP_NUM_THREADS": "2"})
    assert result.stdout.startswith("True\nInputError a mistake\nWorkerLost The role failed in crash"), result
    assert all(
        words in result.stdout for words in ("ZeroDivision", "did not finish hang in 1 s", "died in die")
    )


def test_images_and_routes_give_the_same_run_on_ray(recipe, tmp_path, model_folder):
    for n in range(7):
        (tmp_path / f"{n}.png").write_bytes(picture(n))
    write_lines(tmp_path / "train.jsonl", *({"prompt": "what?", "image": f"{n}.png"} for n in range(7)))
    settings = [
        f"model.path={model_folder('qwen3_5_moe_vl')}",
        "rollout.routing_replay=true",
        "train.steps=2",
    ]
    result = run_command(rlhf_command("train", recipe, *settings))
    assert result.returncode == 0, result.stdout + result.stderr
    rlhf.train(recipe, [*settings, f"output_dir={tmp_path}/local"], local=True)
    assert_same_run(tmp_path / "run", tmp_path / "local")


def test_methods_and_own_parts_give_the_same_run_on_ray(recipe, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def plain(logprobs, old, advantages, _): return -advantages * logprobs"
    )
    texts = write_lines(tmp_path / "texts.jsonl", {"text": "the cat sat"}, {"text": "on a mat"})
    parts = {"name": "hl_gauss", "loss": f"{tmp_path}/mine.py:plain", "branch": {"count": 1}, "reweight": {}}
    parts["text_mix"] = {"path": str(texts), "anchor_weight": 1}
    settings = [f"algorithm={json.dumps(parts)}", "train.steps=2", "eval=null"]
    result = run_command(rlhf_command("train", recipe, *settings))
    assert result.returncode == 0, result.stdout + result.stderr
    rlhf.train(recipe, [*settings, f"output_dir={tmp_path}/local"], local=True)
    assert_same_run(tmp_path / "run", tmp_path / "local")


def test_experience_instructions_and_a_moving_reference_give_the_same_run_on_ray(recipe, tmp_path):
    model = tiny.save_model("llama", tmp_path / "long", max_position_embeddings=4096)
    settings = [
        f"experience={{name: memento, embedder: {tiny.save_classifier(tmp_path / 'embedder', 'bert')}}}",
        "algorithm={reference_decay: 0.5, inspo: {instructions: [a, b], evolve_every: 2, proposals: 1}}",
        *(f"model.path={model}", "writer.max_new_tokens=4", "train.steps=2", "eval=null"),
    ]
    result = run_command(rlhf_command("train", recipe, *settings))
    assert result.returncode == 0, result.stdout + result.stderr
    rlhf.train(recipe, [*settings, f"output_dir={tmp_path}/local"], local=True)
    assert_same_run(tmp_path / "run", tmp_path / "local")


def test_a_temporary_folder_with_an_accent_does_not_stop_ray(recipe):
    with tempfile.TemporaryDirectory(prefix="é ", dir="/tmp") as folder:
        command = rlhf_command("train", recipe, "train.steps=1", "eval=null")
        result = run_command(command, env=os.environ | {"TMPDIR": folder})
    assert result.returncode == 0, result.stdout + result.stderr
