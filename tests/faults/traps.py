"""The test's side of hooks/sitecustomize.py, and what must hold of a run's folder whatever befalls it."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load_file

from tests.distributed.hosts import descendants_in, wait_for
from tests.helpers import read_lines


class Traps:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        path = f"{Path(__file__).with_name('hooks')}:{os.environ['PYTHONPATH']}"
        self.environment = {"TRAPS": str(folder), "PYTHONPATH": path}

    def arm(self, point):
        (self.folder / f"{point}.armed").touch()

    def hold(self, point, explain):
        """Waits until a process stands at that point, and returns it."""
        self.arm(point)
        return self.held(point, explain)

    def held(self, point, explain):
        return wait_for(lambda: self.process(f"{point}.held"), explain)

    def advance(self, point, following):
        self.arm(following)
        self.release(point)

    def release(self, point):
        (self.folder / f"{point}.held").unlink()

    def process(self, file):
        """Among our own descendants, whose ids differ inside a host. None if it has ended."""
        if not (self.folder / file).exists():
            return None
        namespace, inner = (self.folder / file).read_text().split()
        for each in descendants_in(Path(namespace)):
            with suppress(OSError):
                if re.search(rf"NSpid:.*\s{inner}\n", Path(f"/proc/{each.pid}/status").read_text()):
                    return each
        return None


class Audit:
    def __init__(self, run):
        self.run, self._newest, self._digests = run, 0, {}

    def last_step(self):
        file = self.run / "metrics.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return json.loads(lines[-1])["step"] if lines else -1

    def check_checkpoints(self):
        """The newest opens whole, is no older than before, and has not changed since it was first seen."""
        while manifests := sorted(self.run.glob("checkpoints/*/manifest.json")):
            with suppress(FileNotFoundError):  # the run may prune it meanwhile
                folder, digest = manifests[-1].parent, hashlib.sha256()
                for name, size in json.loads(manifests[-1].read_text())["files"].items():
                    digest.update(contents := (folder / name).read_bytes())
                    assert len(contents) == size
                files = (
                    name
                    for name in json.loads(manifests[-1].read_text())["files"]
                    if name.startswith("policy.")
                )
                step, saved = (
                    int(folder.name[5:]),
                    [pair for e in files for pair in load_file(folder / e).items()],
                )
                assert {int(value) for name, value in saved if "/step" in name} == {step}
                assert self._digests.setdefault(step, digest.digest()) == digest.digest()
                assert step >= self._newest
                self._newest = step
                return step
        assert self._newest == 0
        return 0

    def check_finished(self, steps, groups, samples):
        """Every prompt was trained on once. Returns the episodes that went unscored."""
        assert (
            self.check_checkpoints()
            == steps
            == json.loads((self.run / "final/rlhf.json").read_text())["step"]
        )
        lines = [line for line in read_lines(self.run / "metrics.jsonl") if line["step"]]
        assert [line["step"] for line in lines] == list(range(1, steps + 1))
        # A step in which a generator was replaced may have none.
        gaps = [line["policy/logprob_gap"] for line in lines if "policy/logprob_gap" in line]
        assert max(gaps) < 1e-3 and len(gaps) > steps / 2
        episodes = [each for file in self.run.glob("episodes/step-*.jsonl") for each in read_lines(file)]
        played = sorted((each["group"], each["sample"]) for each in episodes)
        assert played == [divmod(n, samples) for n in range(steps * groups * samples)]
        return [each for each in episodes if each["reward"] is None]
