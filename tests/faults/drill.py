"""A streaming run as a job on two hosts, and the ways to hurt it."""

import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tests.distributed.hosts import Host, need_hosts, wait_for
from tests.faults.traps import Audit, Traps
from tests.helpers import rlhf_command, run_command

GROUPS, SAMPLES = 2, 3
DASHBOARD = ("--address", "http://127.0.0.1:8265")
# Ray would take a minute to give up on a silent node.
IMPATIENT = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
CODE = """
import asyncio
from sitecustomize import passing, sign

async def play(task, policy):
    first = await policy.chat(task.messages)
    passing("play")
    await asyncio.sleep(len(first.content) / 20)
    await policy.chat([*task.messages, first.message, {"role": "user", "content": "again"}])

def score(response):
    sign("reward.pid")
    passing("score")
    return sum(map(str.isdigit, response))
"""
SETTINGS = {
    "data": "seeds.jsonl",
    "agent": {"function": "drilled.py:play"},
    "rewards": [{"function": "drilled.py:score", "timeout_seconds": 5}],
    "algorithm": "grpo",
    "rollout": {
        "prompts_per_step": GROUPS,
        "samples_per_prompt": SAMPLES,
        "max_new_tokens": 8,
        "max_staleness": 2,
    },
    "train": {"steps": 10**5, "learning_rate": 1e-3, "checkpoint_every": 2, "keep_checkpoints": 2},
    "recovery": {"hang_seconds": 8, "max_restarts": 20},
    "guards": {"max_truncated_share": 1},
    "tracking": {"wandb": "disabled"},
    "cluster": {
        "pools": {name: {"cpus": 1, "resources": {name: 1}} for name in ("head", "worker")},
        "learner": {"pool": "head"},
        "generator": {"pool": "worker"},
        "agent": {"pool": "worker"},
        "bucket_mib": 0.004,
    },
}


class Drill:
    def __init__(self, folder, model, head, worker, token):
        self.head, self.worker, self.folder = head, worker, folder
        self.traps, self._environment = Traps(folder / "traps"), os.environ | {"RAY_AUTH_TOKEN": token}
        self._job, self._log = None, folder / "submit.log"
        shutil.copytree(model, folder / "model")
        (folder / "recipe").mkdir()
        (folder / "recipe/drilled.py").write_text(CODE)
        (folder / "recipe/seeds.jsonl").write_text("".join(f'{{"prompt": "say {n}"}}\n' for n in range(7)))
        (folder / "recipe/drill.yaml").write_text(json.dumps(SETTINGS | {"model": str(folder / "model")}))
        head.plug_in(worker)
        head.start_ray(
            "head", "--num-cpus=2", '--resources={"head": 1}', **self.traps.environment, **IMPATIENT
        )
        self.start_worker()

    def start_worker(self):
        self.worker.start_ray(
            "worker",
            f"{self.head.address}:6379",
            "--num-cpus=2",
            '--resources={"worker": 1}',
            **self.traps.environment,
        )

    def submit(self, name, *arguments):
        self.audit, recipe = Audit(self.folder / name), self.folder / "recipe/drill.yaml"
        command = rlhf_command(
            "submit", recipe, f"output_dir={self.audit.run}", "--no-check", *arguments, *DASHBOARD
        )
        with self._log.open("w") as log:
            self._job = subprocess.Popen(
                self.head.on_its_network(*command), env=self._environment, stdout=log, stderr=log
            )

    def output(self):
        return self._log.read_text()

    def explain(self):
        return self.output()[-6000:]

    def wait_for(self, condition):
        wait_for(lambda: condition() or self._job.poll() is not None, self.explain)
        assert condition(), self.explain()

    def wait_for_progress(self):
        """Until a step is saved that no earlier start has reached."""
        reached = self.audit.last_step()
        self.wait_for(lambda: self.audit.check_checkpoints() > reached + 1)

    @contextmanager
    def fault(self, point, *expected):
        """Gives the process that is held at that point. Afterwards the run must say why, and go on."""
        start, held = len(self.output()), self.traps.hold(point, self.explain)
        yield held
        self.traps.release(point)
        self.audit.check_checkpoints()
        self.wait_for(lambda: all(re.search(each, self.output()[start:]) for each in expected))
        self.wait_for_progress()

    def ended(self):
        return self._job.wait(300)

    def stop(self):
        job = re.findall(r"ubmitted (?:again as )?(drill-\w+)", self.output())[-1]
        run_command(self.head.on_its_network(*rlhf_command("stop", job, *DASHBOARD)), env=self._environment)
        assert self.ended() == 143, self.explain()

    def finish(self, *arguments):
        """Resumes the run for a few last steps. Returns the episodes that went unscored."""
        steps = self.audit.check_checkpoints() + 3
        self.submit(self.audit.run.name, f"train.steps={steps}", *arguments)
        assert self.ended() == 0, self.explain()
        return self.audit.check_finished(steps, GROUPS, SAMPLES)

    def close(self):
        if self._job is not None:
            self._job.kill()
            self._job.wait()


@contextmanager
def drill_on_two_hosts(model):
    need_hosts()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        token = secrets.token_hex(32)
        hosts = [stack.enter_context(closing(Host(f"192.0.2.{n}", folder / str(n), token))) for n in (1, 2)]
        yield stack.enter_context(closing(Drill(folder, model, *hosts, token)))
