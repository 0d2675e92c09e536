"""Recurrent layers, experts and images on real vLLM. Its kernels need wider heads than the other tests'."""

from unittest.mock import patch

import pytest

from tests import tiny, tiny_vision
from tests.helpers import train, write_lines


def assert_vllm_follows(recipe, folder, *settings):
    steps = train(recipe, f"model.path={folder}", "rollout.engine=vllm", "train.steps=3", *settings)[1:]
    assert len(steps) == 3
    assert all(line["policy/grad_norm"] > 0 and line["policy/logprob_gap"] < 1e-3 for line in steps)


@pytest.mark.parametrize("architecture", ["lfm2", "qwen3_5"])
def test_a_hybrid(recipe, tmp_path, architecture):
    sizes = {"hidden_size": 128, "head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    assert_vllm_follows(recipe, tiny.save_model(architecture, tmp_path / "model", **sizes))


@pytest.mark.parametrize("setting", ["rollout.routing_replay=true", "model.lora.experts=true"])
def test_a_mixture(recipe, tmp_path, setting):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "hidden_size": 64}
    with patch.dict(tiny.MODELS, qwen3_moe=("qwen3_moe", tiny.LLAMA | sizes | {"head_dim": 32})):
        assert_vllm_follows(recipe, tiny.save_model("qwen3_moe", tmp_path / "model"), setting)


@pytest.mark.parametrize(("architecture", "settings"), [("qwen3_vl", []), ("smolvlm", ["model.lora=null"])])
def test_images(recipe, tmp_path, architecture, settings):
    for n in range(7):
        (tmp_path / f"{n}.png").write_bytes(tiny_vision.picture(n, (16 + 8 * n, 16)))
    write_lines(tmp_path / "train.jsonl", *({"prompt": "what?", "image": f"{n}.png"} for n in range(7)))
    text = {"head_dim": 32} | (tiny_vision.mrope(8, 4, 4) if architecture == "qwen3_vl" else {})
    folder = tiny_vision.save_model(architecture, tmp_path / "model", text, {"hidden_size": 64})
    assert_vllm_follows(recipe, folder, *settings)
