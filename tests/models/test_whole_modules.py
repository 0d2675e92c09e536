"""`lora.modules_to_save`, against stock peft."""

import re

import numpy as np
import pytest
import torch

from rlhf.cli import main
from rlhf.recipe.models import LoraSettings
from tests import tiny
from tests.helpers import (
    assert_same_run,
    branching_episodes,
    logprobs_of,
    make_learner,
    policy_batch,
    refusal,
    relative_error,
    stock_logprobs,
    stock_model,
    stock_twin,
    train,
)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    "modules", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head", "norm", "layers.0.mlp"]]
)
def test_peft_loads_what_was_trained_and_we_load_what_peft_saves(tmp_path, is_tied, modules):
    folder, episodes = (
        tiny.save_model("llama", tmp_path / "base", tie_word_embeddings=is_tied),
        branching_episodes(),
    )
    learner = make_learner(folder, LoraSettings(rank=4, alpha=8, modules_to_save=modules))
    twin, ours = stock_twin(learner, folder, tmp_path), np.concatenate(logprobs_of(learner, episodes))
    assert len(learner.roles["policy"].trainable) == sum(each.requires_grad for each in twin.parameters())
    np.testing.assert_allclose(
        torch.cat([stock_logprobs(twin, e) for e in episodes]).detach(), ours, atol=1e-3
    )
    twin.save_pretrained(tmp_path / "theirs")
    for lora in (True, False):
        again = make_learner(tmp_path / "theirs", lora, perturbed=False)
        np.testing.assert_allclose(np.concatenate(logprobs_of(again, episodes)), ours, atol=1e-3)


@pytest.mark.parametrize(
    "module", ["mlp", "down_proj", "post_attention_layernorm", "norm", "embed_tokens", "lm_head"]
)
def test_each_has_the_stock_models_gradient(model_folder, tmp_path, module):
    learner = make_learner(model_folder(), LoraSettings(rank=4, alpha=8, modules_to_save=[module]))
    twin, episodes = stock_twin(learner, model_folder(), tmp_path), branching_episodes()
    learner.accumulate_gradient("policy", policy_batch(episodes, correction="none"))
    sum(-(stock_logprobs(twin, e) * torch.tensor(e.advantages)).sum() for e in episodes).backward()
    names = {
        key: re.sub(r"^base_model.model.|(.modules_to_save)?.default", "", key)
        for key, _ in twin.named_parameters()
    }
    expected = {names[key]: each.grad for key, each in twin.named_parameters() if each.requires_grad}
    assert relative_error(learner.optimizers["policy"].gradients(), expected) < 1e-4


def test_a_run_keeps_its_reference_frozen_resumes_and_exports(recipe, model_folder, tmp_path, capsys):
    whole = "model.lora.modules_to_save=[embed_tokens, lm_head]"
    lines = train(recipe, whole, f"output_dir={tmp_path}/unbroken")
    assert "reference in a worker of its own" in capsys.readouterr().out
    assert max(line["policy/logprob_gap"] for line in lines[1:]) < 1e-4 < lines[-1]["policy/kl"]
    train(recipe, whole, "train.steps=2")
    train(recipe, whole)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert (
        main(["export", str(tmp_path / "run/checkpoints/step-000004"), str(tmp_path / "merged"), "--merge"])
        == 0
    )
    models = (
        stock_model(tmp_path / "merged"),
        stock_model(tmp_path / "run/final", model_folder()),
        stock_model(model_folder()),
    )
    merged, adapted, _ = (model(input_ids=torch.arange(4, 24)[None]).logits for model in models)
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=1e-4)
    assert not torch.equal(models[0].lm_head.weight, models[2].lm_head.weight)


def test_what_cannot_work_is_refused(recipe, offline):
    whole = "model.lora.modules_to_save=[lm_head]"
    assert "Did you mean 'lm_head'" in refusal(recipe, "model.lora.modules_to_save=[lmhead]")
    assert "leaves no frozen backbone" in refusal(recipe, whole, "reference.placement=backbone")
    assert "vLLM's adapters have no modules_to_save" in refusal(recipe, whole, "rollout.engine=vllm")
    assert "has no whole 'lm_head'" in refusal(recipe, whole, f"model={offline('sft')}")
