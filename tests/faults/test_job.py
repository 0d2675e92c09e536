"""Each kind of process and a whole node are killed at chosen points, and nobody has to step in."""

import pytest

from tests.faults.drill import drill_on_two_hosts

REPLACED, RESTARTED = r"Replacing it \(\d+ of recovery.max_restarts", "Starting again from step-"


@pytest.fixture
def drill(model_folder):
    with drill_on_two_hosts(model_folder()) as drill:
        yield drill


def test_a_job_outlives_every_fault(drill):
    drill.submit("run", "--resubmit=2")
    drill.wait_for_progress()
    with drill.fault("score") as reward:
        reward.kill()
    with drill.fault("score") as reward:
        reward.wait(60)  # it hangs there, until the run ends it
    with drill.fault("play", "agent worker died", REPLACED) as agent:
        agent.kill()
    with drill.fault("play", "agent worker hung for 8 s", REPLACED) as agent:
        agent.wait(60)
    with drill.fault("generate", "generator hung for 8 s", REPLACED) as generator:
        generator.suspend()
        generator.wait(120)
    for point in ("generate", "receive"):
        with drill.fault(point, "generator died", REPLACED) as generator:
            generator.kill()
    assert RESTARTED not in drill.output()

    for point, action in (("update", "update"), ("save", "save_state"), ("send", "weights")):
        with drill.fault(point, f"policy died in {action}", RESTARTED) as learner:
            learner.kill()
    for point in ("save", "receive"):
        with drill.fault(point, "controller died", "resuming from"):
            drill.traps.process("controller.pid").kill()
    with drill.fault("receive", "node 192.0.2.2 was lost", "1 of recovery.max_preemptions", RESTARTED):
        drill.worker.lose_power()
        drill.wait_for(lambda: "for a node in place of the lost one" in drill.output())
        drill.start_worker()

    assert "Traceback" not in drill.output(), drill.output()
    drill.stop()
    assert drill.finish() == []


def test_zero_ranks_and_their_node_are_lost_and_the_allowance_runs_out(drill):
    ranks = "cluster={pools: {main: {cpus: 2, nodes: 2}}, learner: {zero_stage: 3}}"
    settings = "cluster=null", ranks, "agent=null", "recovery.max_preemptions=0"
    drill.submit("run", *settings)
    drill.wait_for_progress()
    with drill.fault("update", r"policy \(rank \d\) died in update", RESTARTED) as rank:
        rank.kill()
    drill.traps.hold("save", drill.explain)
    drill.worker.lose_power()
    assert drill.ended() == 1, drill.explain()
    assert "node 192.0.2.2 was lost" in drill.output() and "max_preemptions allows 0" in drill.output()
    drill.traps.release("save")
    assert drill.finish("cluster=null", "agent=null") == []  # on the one host that is left


def test_ranks_are_killed_in_a_background_save_and_then_their_node_never_returns(drill):
    pool = "pools: {main: {cpus: 2, nodes: 2, min_nodes: 1}}"
    settings = (
        "cluster=null",
        f"cluster={{{pool}, learner: {{zero_stage: 2}}, wait_seconds: 10}}",
        "agent=null",
    )
    drill.submit("run", *settings)
    drill.wait_for_progress()
    with drill.fault("save", r"policy \(rank \d\) died in", RESTARTED) as rank:
        saved = drill.audit.check_checkpoints()
        drill.wait_for(lambda: drill.audit.last_step() > saved + 2)  # the steps go on beside the save
        assert drill.audit.check_checkpoints() == saved
        rank.kill()
    with drill.fault("save", "node 192.0.2.2 was lost", "Going on with fewer: policy 1 x ZeRO-2", RESTARTED):
        drill.worker.lose_power()
    drill.stop()
    assert drill.finish("cluster=null", "agent=null") == []
