"""The start-up check in bf16, on models whose attention scores are too large for eager attention to keep."""

import math

import pytest
import torch
import transformers

from rlhf.errors import InputError
from rlhf.models import verification
from rlhf.models.backbone import Backbone
from rlhf.models.fast_paths import relative_error
from tests import tiny
from tests.helpers import model_settings, train

ADDED = 2048
STILL = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e9}}  # the last pair hardly turns
BIASED = {"attention_bias": True, **STILL}


def with_large_scores(architecture, folder, **changes):
    """Adds a constant to every q.k of the first layer, through one coordinate of each head."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.save_model(architecture, folder, **changes)
    )
    attention = model.model.layers[0].self_attn
    last = slice(attention.head_dim - 1, None, attention.head_dim)
    with torch.no_grad():
        for projection in (attention.q_proj, attention.k_proj):
            projection.weight[last], projection.bias[last] = 0, math.sqrt(ADDED)
    model.save_pretrained(folder)
    return folder


def in_bf16(folder):
    return Backbone(model_settings(folder, dtype="bfloat16"))


def test_a_bf16_model_with_large_scores_trains_on_the_tree(recipe, tmp_path):
    folder = with_large_scores("qwen2", tmp_path / "model", **STILL)
    assert in_bf16(folder).uses_tree
    steps = train(recipe, f"model.path={folder}", "model.dtype=bfloat16", "train.steps=2")[1:]
    assert len(steps) == 2
    assert all(line["policy/grad_norm"] > 0 and line["policy/logprob_gap"] < 0.05 for line in steps)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("qwen2", STILL), ("gpt_oss", BIASED), ("gemma2", BIASED | {"attn_logit_softcapping": 2000.0})],
    ids=["plain", "sinks", "soft cap"],
)
def test_the_second_reference_is_the_model_without_the_rounding(tmp_path, architecture, changes):
    folder = with_large_scores(architecture, tmp_path, **changes)
    sequences = verification._probe_sequences(tiny.VOCABULARY)

    @torch.no_grad()
    def references(dtype):
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(folder, dtype=dtype, attn_implementation="eager")
        return verification._stock_logits(model, sequences, tiny.VOCABULARY)

    (exact,), (eager, unrounded) = references(torch.float32), references(torch.bfloat16)
    assert relative_error(unrounded, exact) < 0.1 < relative_error(eager, exact)
    in_bf16(folder)  # is not refused


@pytest.mark.parametrize("architecture", [*tiny.TREE_MODELS, "bloom"])
def test_bf16_chooses_the_attention_that_fp32_does(model_folder, architecture):
    assert in_bf16(model_folder(architecture)).uses_tree == (architecture in tiny.TREE_MODELS)


def test_plain_rows_with_large_scores_run_on_the_kernel_that_keeps_them(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "_switch_to_tree", lambda *_: "it has other layers")
    backbone = in_bf16(with_large_scores("qwen2", tmp_path, **STILL))
    assert not backbone.uses_tree and backbone.model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("unread", [{"logit_scale": 1.25}, {"final_logit_softcapping": 1.0}], ids=str)
def test_a_head_that_we_misread_is_refused_in_bf16_too(tmp_path, unread):
    with pytest.raises(InputError, match="transforms its logits"):
        in_bf16(with_large_scores("qwen2", tmp_path, **STILL, **unread))  # keys that Qwen2 itself ignores


def test_a_model_that_transforms_its_logits_is_refused_in_bf16(tmp_path, monkeypatch):
    forward = transformers.Qwen2ForCausalLM.forward

    def squashed(model, **inputs):
        output = forward(model, **inputs)
        output.logits = output.logits.tanh()
        return output

    monkeypatch.setattr(transformers.Qwen2ForCausalLM, "forward", squashed)
    with pytest.raises(InputError, match="transforms its logits"):
        in_bf16(with_large_scores("qwen2", tmp_path, **STILL))
