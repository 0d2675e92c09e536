"""Whole runs that sample with real vLLM."""

import pytest
from vllm.v1.engine.async_llm import AsyncLLM

from tests.helpers import read_lines, resend_earlier_weights, rlhf_command, run_command, train

ALARM = "sampler and learner differ"
ON_VLLM = ("rollout.engine=vllm", "train.steps=5")
# In the CPU build, the Transformers back end refuses an adapter on lm_head.
LAYERS = "[embed_tokens, q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]"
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


@pytest.mark.parametrize(
    ("is_tied", "tuning"),
    [
        pytest.param(False, f"model.lora.target_modules={LAYERS}", id="an adapter with embeddings"),
        pytest.param(True, "model.lora=null", id="tied weights"),
    ],
)
def test_the_transformers_back_end_follows_the_learner_and_a_skipped_transfer_trips_the_alarm(
    recipe, model_folder, monkeypatch, capsys, is_tied, tuning
):
    """From 0.35, this back end is the one that runs Qwen2 and Llama."""
    started, start = [], AsyncLLM.from_engine_args
    monkeypatch.setattr(AsyncLLM, "from_engine_args", lambda own: started.append(start(own)) or started[0])
    resend_earlier_weights(monkeypatch, at_version=2)
    model = f"model.path={model_folder('qwen2', tie_word_embeddings=is_tied)}"
    metrics = train(recipe, *ON_VLLM, "rollout.vllm.model_impl=transformers", model, tuning)
    assert started[0].model_config.using_transformers_backend()
    assert [line["policy/logprob_gap"] < 1e-3 for line in steps_of(metrics)] == [
        True,
        True,
        False,
        True,
        True,
    ]
    assert f"step 3: {ALARM}" in "".join(capsys.readouterr())
