"""Seeded kills at random moments, recoveries included. KILLS and SEED in the environment choose them."""

import os
import random
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import psutil

from tests.distributed.hosts import wait_for
from tests.faults.drill import drill_on_two_hosts

VICTIMS = {"reward": 25, "agent": 25, "generator": 25, "learner": 13, "controller": 8, "node": 4}
IMPATIENT_SHARE = 0.25  # of the kills, which do not wait for the run to recover from the last


def test_random_kills(model_folder):
    kills, chance = int(os.environ.get("KILLS", 3)), random.Random(int(os.environ.get("SEED", 0)))
    counts, start = Counter(), time.monotonic()
    with drill_on_two_hosts(model_folder()) as drill:
        drill.submit("run", f"--resubmit={kills}", "recovery.hang_seconds=60")
        drill.wait_for_progress()
        for number, victim in enumerate(chance.choices([*VICTIMS], [*VICTIMS.values()], k=kills), 1):
            time.sleep(chance.uniform(0, 2))
            if victim == "node":
                drill.worker.lose_power()
                drill.start_worker()
            else:
                wait_for(partial(killed, drill, victim), drill.explain)
            counts[victim] += 1
            print(f"kill {number}: {victim}, at step {drill.audit.last_step()}", flush=True)
            drill.audit.check_checkpoints()
            if chance.random() > IMPATIENT_SHARE or number == kills:
                drill.wait_for_progress()
        output = drill.output()
        drill.stop()
        unscored = drill.finish()
        remedies = {each: output.count(each) for each in ("Replacing it", "Starting again", "ubmitted again")}
        print(dict(counts), remedies, f"{drill.audit.last_step()} steps in {time.monotonic() - start:.0f} s")
        print("unscored:", dict(Counter(each["error"] for each in unscored)))
    assert all("was lost" in each["error"] or "process" in each["error"] for each in unscored)


def killed(drill, victim):
    """False while the run has no such process."""
    with suppress(psutil.NoSuchProcess):
        if process := drill.traps.process(f"{victim}.pid"):
            process.kill()
            return True
    return False
