"""The fused layers and the head, in the forms that they take on a GPU, against the plain ones on the CPU."""

import numpy as np
import pytest
import torch

from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native.engine import NativeEngine
from rlhf.models.backbone import Backbone
from rlhf.models.fast_paths import with_gradients
from rlhf.models.role import RoleSpec
from rlhf.recipe.models import LoraSettings
from rlhf.recipe.train import TrainSettings
from tests import helpers, tiny
from tests.gpu_sim.device import simulated_gpu
from tests.helpers import (
    branching_episodes,
    episode_of,
    generate,
    logprobs_of,
    make_learner,
    model_settings,
    policy_batch,
    relative_error,
)


@pytest.fixture
def wide_model(tmp_path):
    """Its gated layer is as lopsided as a real model's."""
    return lambda name: tiny.save_model(name, tmp_path, **{} if name == "gpt2" else {"intermediate_size": 80})


def learner_of_three_roles(folder, **options):
    """Beside the policy there are a reference, and an adapter of another rank on other layers."""
    lora = LoraSettings(
        rank=12,
        target_modules=["c_fc"]
        if (folder / "config.json").read_text().count("GPT2")
        else ["up_proj", "v_proj"],
    )
    settings = model_settings(folder, dtype="float32").model_copy(update={"lora": lora})
    others = (
        RoleSpec("other", settings, ("logprobs",), TrainSettings()),
        RoleSpec("reference", settings, ("logprobs",)),
    )
    learner = make_learner(folder, dtype="float32", others=others, **options)
    helpers.perturb(learner, seed=1, role="other")
    return learner


def gradients_and_logprobs(learner):
    found, episodes = {}, branching_episodes()
    for role in ("other", "policy"):
        learner.accumulate_gradient(role, policy_batch(episodes, correction="none"))
        found[role] = {name: each.cpu() for name, each in learner.optimizers[role].gradients().items()}
    return found, np.concatenate(logprobs_of(learner, episodes, "reference"))


@pytest.mark.parametrize(
    ("architecture", "checkpointing"), [("qwen2", False), ("qwen3", True), ("gemma2", False), ("gpt2", False)]
)
def test_each_roles_gradient_is_that_of_the_plain_layers(wide_model, capsys, architecture, checkpointing):
    folder = wide_model(architecture)
    expected, reference = gradients_and_logprobs(learner_of_three_roles(folder, model={"fast_paths": False}))
    with simulated_gpu():
        learner = learner_of_three_roles(folder, activation_checkpointing=checkpointing)
        actual, logprobs = gradients_and_logprobs(learner)
    assert learner.backbone._joined and "running without" not in capsys.readouterr().err
    assert all(relative_error(actual[role], expected[role]) < 1e-4 for role in expected)
    np.testing.assert_allclose(logprobs, reference, atol=1e-4)


def test_an_engine_on_the_learners_weights_samples_from_the_policy_after_another_role_has_run(
    gpu, wide_model
):
    learner = learner_of_three_roles(wide_model("qwen2"))
    engine = NativeEngine(learner.roles["policy"], 64, 8, owns_weights=False)
    request = Request(np.arange(5, dtype=np.int32), Sampling(3), 0)
    logprobs_of(learner, branching_episodes()[:1], "other")
    (reply,) = generate(engine, [request])
    np.testing.assert_allclose(
        reply.logprobs, logprobs_of(learner, [episode_of(request.context, reply)])[0], atol=1e-4
    )


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2"])
def test_logits_are_not_rounded_to_bf16_and_come_from_an_aligned_product(
    gpu, model_folder, monkeypatch, architecture, trained
):
    head = Backbone(model_settings(model_folder(architecture))).head
    weight, widths, mm = head.projection.weight.requires_grad_(trained), set(), torch.mm
    assert weight.dtype == torch.bfloat16 and head.vocabulary_size % 8

    def noting_widths(left, right, **options):
        widths.update(right.shape if "out_dtype" in options else ())
        return mm(left, right, **options)

    monkeypatch.setattr(torch, "mm", noting_widths)
    hidden = 5 * torch.randn(9, 32, generator=torch.Generator().manual_seed(0)).to("cuda", torch.bfloat16)
    targets = torch.arange(9, device="cuda")

    def exact(rows):
        logits = rows.float() @ weight[: head.vocabulary_size].float().T
        logits = head.softcap * torch.tanh(logits / head.softcap) if head.softcap else logits
        return (logits / 0.7).log_softmax(-1)[targets, targets]

    def outcome(logprobs_at):
        weight_grad = torch.autograd.grad(logprobs_at(hidden.clone()).sum(), weight) if trained else ()
        return [each.float().cpu() for each in (*with_gradients(logprobs_at, hidden), *weight_grad)]

    (actual, *grads), (expected, *expected_grads) = map(
        outcome, (lambda x: head.logprobs(x, targets, 0.7), exact)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert relative_error(dict(enumerate(grads)), dict(enumerate(expected_grads))) < 0.01
    assert widths and not any(width % 8 for width in widths)
    padded = head.padded_logits(hidden).detach().cpu()
    assert padded[:, head.vocabulary_size :].isneginf().all()
    torch.testing.assert_close(padded[:, : head.vocabulary_size], head.logits(hidden).detach().cpu())
