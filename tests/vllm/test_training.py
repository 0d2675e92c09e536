"""Whole runs that sample with real vLLM."""

import pytest

from tests.helpers import read_lines, resend_earlier_weights, rlhf_command, run_command, train

ALARM = "sampler and learner differ"
ON_VLLM = ("rollout.engine=vllm", "train.steps=5")
AGENT = """
async def twice(task, policy):
    first = await policy.chat(task.messages)
    await policy.chat([*task.messages, first.message, {"role": "user", "content": "again"}])
"""


def steps_of(metrics):
    steps = [line for line in metrics if line["step"]]
    assert len(steps) == 5 and all(line["policy/grad_norm"] > 0 for line in steps)
    return steps


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        pytest.param(
            "llama",
            ["cluster.generator.replicas=2", "agent.function=agent.py:twice", "rollout.max_staleness=1"],
            id="an adapter to two replicas, with two turns, streaming",
        ),
        pytest.param(
            "qwen3",
            [
                "model.lora=null",
                "cluster.learner={workers: 2, zero_stage: 3}",
                "cluster.generator.tensor_parallel=2",
                "cluster.bucket_mib=0.02",
            ],
            id="tied weights in buckets, from ZeRO shards to vLLM shards",
        ),
    ],
)
def test_the_sampler_follows_the_learner_on_ray(recipe, tmp_path, model_folder, architecture, settings):
    (tmp_path / "agent.py").write_text(AGENT)
    command = rlhf_command("train", recipe, *ON_VLLM, f"model={model_folder(architecture)}", *settings)
    result = run_command(command, timeout=900, cwd=tmp_path)
    assert result.returncode == 0 and ALARM not in result.stdout + result.stderr, (
        result.stdout + result.stderr
    )
    assert all(
        line["policy/logprob_gap"] < 1e-3 for line in steps_of(read_lines(tmp_path / "run/metrics.jsonl"))
    )


@pytest.mark.parametrize("tuning", ["model.lora.rank=4", "model.lora=null"])
def test_a_skipped_transfer_trips_the_alarm(recipe, monkeypatch, capsys, tuning):
    resend_earlier_weights(monkeypatch, at_version=2)
    gaps = [line["policy/logprob_gap"] for line in steps_of(train(recipe, *ON_VLLM, tuning))]
    assert [gap < 1e-3 for gap in gaps] == [True, True, False, True, True]
    assert f"step 3: {ALARM}" in "".join(capsys.readouterr())
