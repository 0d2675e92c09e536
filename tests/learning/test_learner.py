import asyncio
import dataclasses
import itertools
import math
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from rlhf.cluster.faults import WorkerLost
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Request, Sampling
from rlhf.learning.optimizer import Optimizer
from rlhf.models.backbone import Backbone
from rlhf.models.flops import PassShape, TrainingFlops, rated_flops
from rlhf.models.role import Role, RoleSpec
from rlhf.models.sizes import Sizes
from rlhf.models.token_budget import GpuSharing, tokens_that_fit
from rlhf.recipe.models import LoraSettings, ModelSettings
from rlhf.recipe.train import TrainSettings
from rlhf.tracking.usage import Usage, usage_metrics
from tests import tiny
from tests.helpers import (
    branching_episodes,
    episode_of,
    generate,
    logprobs_of,
    make_engine,
    make_learner,
    policy_batch,
    relative_error,
    reply_of,
    stock_model,
    tokens,
    train,
    transfer,
)


def test_turns_extend_a_sequence_or_start_a_new_one():
    episode = episode_of([1, 2], reply_of([3]))
    episode.add_turn(np.array([1, 2, 3, 4], np.int32), reply_of([5]))
    episode.add_turn(np.array([1, 2, 4, 5, 6], np.int32), reply_of([7], "length"))
    assert [s.token_ids.tolist() for s in episode.sequences] == [[1, 2, 3, 4, 5], [1, 2, 4, 5, 6, 7]]
    assert episode.sequences[0].versions.tolist() == [-1, -1, 0, -1, 0]
    assert (episode.action_ids.tolist(), episode.finish) == ([3, 5, 7], "length")


def test_a_sampled_end_token_is_trained_even_though_it_is_also_the_padding(model_folder):
    learner, episode = make_learner(model_folder()), episode_of([tiny.BOS, tiny.EOS, 7], reply_of([tiny.EOS]))
    episode.advantages = np.ones(1, np.float32)
    before = learner.update("policy", policy_batch([episode]), learning_rate=0.01).logprobs[0]
    assert logprobs_of(learner, [episode])[0] > before + 0.1


def test_the_learner_computes_each_token_once_and_the_head_only_for_actions(model_folder):
    learner, episodes, rows = make_learner(model_folder()), branching_episodes(), {}
    model = learner.backbone.model
    model.get_input_embeddings().register_forward_hook(lambda _, i, out: rows.update(body=out.shape[1]))
    model.get_output_embeddings().register_forward_hook(lambda _, i, out: rows.update(head=len(out)))
    learner.accumulate_gradient("policy", policy_batch(episodes))
    inputs = {tuple(s.token_ids[:n]) for e in episodes for s in e.sequences for n in range(1, len(s))}
    actions = {
        tuple(s.token_ids[: n + 1])
        for e in episodes
        for s in e.sequences
        for n in np.flatnonzero(s.action_mask)
    }
    assert rows == {"body": len(inputs), "head": len(actions)}


def test_activation_checkpointing_keeps_less(model_folder):
    def kept(checkpointing):
        learner, sizes = make_learner(model_folder(), activation_checkpointing=checkpointing), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            learner.accumulate_gradient("policy", policy_batch(branching_episodes()))
        return sum(sizes)

    assert kept(True) < kept(False) / 2


@pytest.mark.parametrize(("lora", "fast_paths"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "qwen2_moe"])
def test_a_token_keeps_no_more_than_the_automatic_budget_leaves_room_for(
    model_folder, architecture, lora, fast_paths
):
    learner = make_learner(
        model_folder(architecture), lora, dtype="bfloat16", model={"fast_paths": fast_paths}
    )
    body = dataclasses.replace(learner.roles["policy"].spec, outputs=("values",))  # without the head's chunks

    def kept(count):
        """In bf16 the CPU's attention keeps its inputs alone, as a GPU's does."""
        episode, held = episode_of(tokens(np.random.default_rng(0), count), reply_of([3])), {}
        episode.advantages = np.ones(1, np.float32)

        def note(tensor):
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            learner.accumulate_gradient("policy", policy_batch([episode]))
        return sum(storage.nbytes() for storage in held.values())

    # Half of the estimate for two layers is what they keep. The other half is one layer's backward pass.
    estimate = Sizes.of(body.model).pass_bytes(16, [body], checkpointing=False, is_sharded=False, on_gpu=True)
    assert 0.6 < (kept(32) - kept(16)) / (estimate / 2) < 1 / 0.7


def test_the_automatic_budget_is_a_power_of_two_that_leaves_a_margin(model_folder):
    def chosen(free, **sharing):
        return tokens_that_fit(lambda tokens: 1000 + tokens, free, GpuSharing(**sharing))

    assert [chosen(free) for free in (0, 7000, 7500, 13_000, 1e12)] == [256, 2048, 4096, 4096, 32768]
    assert chosen(13_000, generator_overlaps=True) == 2048
    assert [make_learner(model_folder(), microbatch_tokens=n).budget.tokens for n in (None, 70)] == [1024, 70]


@pytest.mark.parametrize(
    ("architecture", "lora"), [("llama", True), ("llama", False), ("gpt2", False), ("qwen2_moe", False)]
)
def test_the_flops_of_the_weights_are_those_that_torch_counts(model_folder, architecture, lora):
    model = stock_model(model_folder(architecture))
    model.set_experts_implementation("eager")
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).get_base_model()
        model.enable_input_require_grads()
    adapter = sum(each.numel() for each in model.parameters() if each.requires_grad) if lora else None
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(10)[None]).logits.sum().backward()
    counted, flops = counter.get_flop_counts()["Global"], TrainingFlops.of(model, adapter)
    attention = counted.pop(torch.ops.aten.bmm)  # eager attention computes the whole square
    assert 10 * (flops.per_token + flops.per_head_row) == sum(counted.values())
    assert 10 * 10 * sum(flops.per_attended_pair.values()) == pytest.approx(attention, rel=0.01)


def test_a_pass_counts_shared_tokens_once_and_only_the_keys_in_their_windows():
    sequences = [np.array(each, np.int32) for each in ([1, 2, 3, 4], [7], [1, 2, 5], [1, 2, 5])]
    tree, rows = (PassShape.of(sequences, 0, share) for share in (True, False))
    assert (tree.tokens, rows.tokens) == (6, 11)
    assert (tree.attended_pairs(None), tree.attended_pairs(2)) == (10 + 1 + 3, 7 + 1 + 2)


def test_a_gpus_rate_is_known_by_its_name():
    names = (
        "H100 80GB HBM3",
        "H100 PCIe",
        "A100-SXM4-80GB",
        "L40S",
        "L4",
        "A10G",
        "A100-SXM4-40GB MIG 1g.5gb",
    )
    rates = [rated_flops(f"NVIDIA {name}") for name in names]
    assert rates == [989e12, 756e12, 312e12, 362e12, 121e12, None, None]


def test_a_learner_reports_the_work_of_its_updates_once(model_folder):
    learner, episodes = make_learner(model_folder()), branching_episodes()
    logprobs_of(learner, episodes)
    learner.update("policy", policy_batch(episodes), 0.01)
    inputs = {tuple(s.token_ids[:n]) for e in episodes for s in e.sequences for n in range(1, len(s))}
    usage, flops = learner.usage()["policy"], learner.roles["policy"].flops
    assert usage.tokens == len(inputs) and usage.seconds > 0 and usage.rated_flops is None
    least = len(inputs) * flops.per_token + sum(map(len, inputs)) * flops.per_attended_pair[None]
    assert least < usage.flops < least + sum(each.action_count for each in episodes) * flops.per_head_row
    assert usage_metrics("policy", [learner.usage()["policy"]]).keys() == {"memory/policy/host_gib"}


def test_the_slowest_rank_sets_the_speed_and_the_fullest_the_memory():
    ranks = [Usage(100, 30.0, 1.0, 100.0, gpu_bytes=2**31), Usage(300, 50.0, 2.0, 100.0, gpu_bytes=2**30)]
    expected = {"speed/a/tokens_per_second": 200, "speed/a/mfu": 0.2, "memory/a/gpu_gib": 2}
    assert usage_metrics("a", ranks) == expected


@pytest.mark.parametrize("fault", ["lost", "silent"])
def test_a_generator_that_does_not_report_costs_only_its_own_metrics(recipe, monkeypatch, fault):
    usage, calls = Generator.usage, itertools.count()

    async def failing_once(generator):
        if next(calls):
            return usage(generator)
        if fault == "silent":
            await asyncio.Future()
        raise WorkerLost("generator", "It died.")

    monkeypatch.setattr(Generator, "usage", failing_once)
    monkeypatch.setattr("rlhf.training.roles._USAGE_SECONDS", 1)
    first, second = (
        {key for key in line if key.startswith(("speed", "memory"))}
        for line in train(recipe, "train.steps=2", "eval=null")
    )
    assert first == {"speed/policy/tokens_per_second", "memory/policy/host_gib", "memory/reference/host_gib"}
    assert second == first | {"speed/generator/tokens_per_second", "memory/generator/host_gib"}


def test_the_optimiser_is_adamw_with_clipping():
    values = {
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 0.01,
        "weight_decay": 0.3,
        "max_grad_norm": 2.0,
    }
    ours, theirs = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2, 2))
    optimizer = Optimizer({"weight": ours}, TrainSettings(**values))
    stock = torch.optim.AdamW([theirs], lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.3)
    for scale in (0.1, 5.0, -1.0):
        for weight in (ours, theirs):
            (scale * weight.square().sum()).backward()
        assert optimizer.step(0.1) == pytest.approx(nn.utils.clip_grad_norm_([theirs], 2.0).item())
        stock.step()
        stock.zero_grad()
    torch.testing.assert_close(ours, theirs)


def test_small_updates_add_up_under_bf16():
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = Optimizer({"weight": weight}, TrainSettings())
    for _ in range(100):
        weight.sum().backward()
        optimizer.step(1e-4)
    assert weight.tolist() == pytest.approx([0.99, 0.99], abs=2e-3)
    assert {tensor.dtype for _, tensor in optimizer.state()} == {torch.float32}


def test_a_gradient_that_is_not_finite_changes_nothing(model_folder):
    learner, episodes = make_learner(model_folder()), branching_episodes()
    before = {key: tensor.clone() for key, tensor in learner.optimizers["policy"].state()}
    assert not math.isfinite(learner.update("policy", policy_batch(episodes[:1], [math.inf]), 0.01).grad_norm)
    assert all(torch.equal(tensor, before[key]) for key, tensor in learner.optimizers["policy"].state())
    assert math.isfinite(learner.update("policy", policy_batch(episodes), 0.01).grad_norm)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_bf16_follows_fp32(model_folder, architecture, lora):
    folder, settings = model_folder(architecture), {"lora": lora}
    exact, rough = (make_learner(folder, dtype=dtype, **settings) for dtype in ("float32", "bfloat16"))
    assert rough.backbone.uses_tree and rough.backbone.model.dtype == torch.bfloat16
    for learner in (exact, rough):
        learner.accumulate_gradient("policy", policy_batch(branching_episodes(), correction="none"))
    assert (
        relative_error(rough.optimizers["policy"].gradients(), exact.optimizers["policy"].gradients()) < 0.15
    )
    engine, context = make_engine(folder, lora, "bfloat16"), np.arange(12, dtype=np.int32)
    transfer(rough, engine, 1)
    episode = episode_of(context, generate(engine, [Request(context, Sampling(20), 0)])[0])
    assert np.abs(logprobs_of(rough, [episode])[0] - episode.sampler_logprobs).mean() < 0.05


def test_adapters_leave_routers_experts_and_the_head_alone(model_folder):
    names = make_learner(model_folder("qwen2_moe")).roles["policy"].trainable
    assert {name.split(".", 3)[3].partition(".lora_")[0] for name in names} == {
        *(f"self_attn.{part}_proj" for part in "qkvo"),
        *(f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")),
    }


@pytest.mark.parametrize("lora", [False, True])
def test_whole_weights_carry_all_that_the_models_files_hold_and_a_checkpoint_only_what_trains(tmp_path, lora):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1}
    with patch.dict(tiny.MODELS, glm=("glm4_moe", {**tiny.MODELS["llama"][1], **experts, "head_dim": 8})):
        folder = tiny.save_model("glm", tmp_path / "model")
    learner, stored = make_learner(folder, lora), load_file(folder / "model.safetensors")
    (bias,) = (name for name in stored if name.endswith("e_score_correction_bias"))
    sent = learner.weights(
        "policy", 1, learner.buckets("policy", 2**30), 0, "as_held" if lora else "as_saved"
    ).tensors()
    assert bias not in sent if lora else sent.keys() == stored.keys()
    learner.save_state(tmp_path)
    assert not any(bias in key for key in load_file(tmp_path / "policy.safetensors"))
    transfer(learner, make_engine(folder, lora), 1)  # which refuses any name that only one side has


def test_named_targets(model_folder):
    model = ModelSettings(path=str(model_folder()), lora=LoraSettings(target_modules=["q_proj", "up_proj"]))
    role = Role(Backbone(model), RoleSpec("policy", model, ("logprobs",), TrainSettings()), seed=0)
    assert {name.split(".")[4] for name in role.trainable} == {"q_proj", "up_proj"}
