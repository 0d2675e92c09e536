"""Whole weights go by broadcast from ZeRO-3 ranks on two hosts to both ranks of a real vLLM."""

from tests.faults.drill import GROUPS, SAMPLES, drill_on_two_hosts
from tests.helpers import read_lines

CLUSTER = """{
    pools: {both: {cpus: 2, nodes: 2}, worker: {cpus: 1, resources: {worker: 1}}},
    learner: {pool: both, zero_stage: 3}, generator: {pool: worker, tensor_parallel: 2}, bucket_mib: 0.05
}"""


def test_the_sampler_follows_every_broadcast_though_it_is_killed_in_one(model_folder):
    with drill_on_two_hosts(model_folder("qwen3")) as drill:
        drill.submit(
            "run",
            "cluster=null",
            f"cluster={' '.join(CLUSTER.split())}",
            "agent=null",
            "model.lora=null",
            "rollout={engine: vllm, max_staleness: 0}",
            "recovery.hang_seconds=120",
        )
        drill.wait_for_progress()
        with drill.fault("receive", "generator died", "Replacing it") as generator:
            generator.kill()
        drill.stop()
        assert "failed its probe" not in drill.output() and "Starting again" not in drill.output()
        lines = [line for line in read_lines(drill.audit.run / "metrics.jsonl") if line["step"]]
        assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
        assert all(line["train/episodes"] == GROUPS * SAMPLES for line in lines)
        assert sum(line.get("policy/grad_norm", 0) > 0 for line in lines) > 2
        gap = max(line["policy/logprob_gap"] for line in lines)
        print(f"The largest gap in {len(lines)} steps is {gap:.1e}.")
        assert gap < 1e-3
