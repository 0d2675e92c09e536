"""Recurrent layers, experts and images on real vLLM. Its kernels need wider heads than the other tests'."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from rlhf.errors import InputError
from tests import tiny, tiny_vision
from tests.helpers import train, write_lines


def assert_vllm_follows(recipe, folder, *settings, gap=1e-3):
    steps = train(recipe, f"model.path={folder}", "rollout.engine=vllm", "train.steps=3", *settings)[1:]
    assert len(steps) == 3
    assert all(line["policy/grad_norm"] > 0 and line["policy/logprob_gap"] < gap for line in steps)


def test_a_hybrid_with_convolutions(recipe, tmp_path):
    """With its own CPU kernels, vLLM's logits for this family differ from the stock model's."""
    plain = "rollout.vllm={compilation_config: {custom_ops: [none]}}"
    sizes = {"hidden_size": 128, "conv_dim": 128, "block_dim": 128, "head_dim": 32}
    assert_vllm_follows(recipe, tiny.save_model("lfm2", tmp_path / "model", **sizes), plain)


def test_a_hybrid_with_the_gated_delta_rule(recipe, tmp_path):
    """On a CPU, vLLM has this layer only in bf16."""
    sizes = {"hidden_size": 128, "head_dim": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = tiny.save_model("qwen3_5", tmp_path / "model", **sizes, initializer_range=0.05)
    assert_vllm_follows(recipe, folder, "model.dtype=bfloat16", gap=0.02)


@pytest.fixture
def mixture(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "hidden_size": 64}
    with patch.dict(tiny.MODELS, qwen3_moe=("qwen3_moe", tiny.LLAMA | sizes | {"head_dim": 32})):
        return tiny.save_model("qwen3_moe", tmp_path / "model")


def test_a_mixture(recipe, mixture):
    assert_vllm_follows(recipe, mixture, "model.lora=null")


@pytest.mark.parametrize("setting", ["rollout.routing_replay=true", "model.lora.experts=true", "seed=0"])
def test_what_needs_vllms_triton_kernels_runs_on_a_gpu_and_is_refused_elsewhere(recipe, mixture, setting):
    refused = pytest.raises(InputError, match=r"only on a GPU.*rollout.engine=native")
    with nullcontext() if torch.cuda.is_available() else refused:
        assert_vllm_follows(recipe, mixture, setting)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3_vl", []),
        ("smolvlm", ["model.lora=null"]),
        ("smolvlm", ["model.lora=null", "model.train_tower=true"]),
    ],
)
def test_images(recipe, tmp_path, architecture, settings):
    for n in range(7):
        (tmp_path / f"{n}.png").write_bytes(tiny_vision.picture(n, (16 + 8 * n, 16)))
    write_lines(tmp_path / "train.jsonl", *({"prompt": "what?", "image": f"{n}.png"} for n in range(7)))
    text = {"head_dim": 32} | (
        tiny_vision.mrope(8, 4, 4, mrope_interleaved=True) if architecture == "qwen3_vl" else {}
    )
    folder = tiny_vision.save_model(architecture, tmp_path / "model", text, {"hidden_size": 64})
    assert_vllm_follows(recipe, folder, *settings)
