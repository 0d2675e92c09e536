"""Real DeepSpeed ranks in Ray actors, beside the plain torch learner."""

import asyncio
import math
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from rlhf.algorithms.losses import value_loss
from rlhf.algorithms.methods import archer
from rlhf.algorithms.methods.text_mix import text_loss
from rlhf.algorithms.objective import Head, Minibatch, Objective
from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.group import ResourceSpec
from rlhf.cluster.local import LocalGroup
from rlhf.episode import Episode
from rlhf.learning.backends import make_backend
from rlhf.learning.learner import Learner
from rlhf.learning.microbatches import partition_batch
from rlhf.learning.optimizer import Offload
from rlhf.learning.zero import config
from rlhf.models import head, saving
from rlhf.models.experts import ROUTES
from rlhf.models.role import RoleSpec
from rlhf.planning.plan import make_plan
from rlhf.recipe.cluster import ClusterSettings, LearnerSettings
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.models import LoraSettings
from rlhf.recipe.train import TrainSettings
from rlhf.rewards.classifier import Classifier
from rlhf.training.launch import open_runtime
from rlhf.training.remote_role import RemoteClassifier, RemoteRole
from tests import tiny
from tests.helpers import (
    branching_episodes,
    model_settings,
    perturb,
    policy_batch,
    relative_error,
    stage_objectives,
    stock_logprobs,
    stock_model,
    whole_state,
)

stages = pytest.mark.parametrize("stage", [1, 2, 3])
run = asyncio.run


@pytest.fixture(scope="module")
def runtime():
    with open_runtime(ClusterSettings(), [ResourceSpec()], 400, print) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def ranks(runtime):
    """Two processes, in which each test builds learners of its own."""
    return run(runtime.start("ranks", ResourceSpec(workers=2, collective=True), object))


def build(_, specs, train, zero):
    head.CHUNK_LOGITS["cpu"] = 7 * tiny.VOCABULARY if zero else 2**23  # so that ranks differ in chunks
    learner = Learner(specs, train, 1.0, 0, zero, None, zero.sequence_parallel if zero else 1)
    for seed, role in enumerate(learner.optimizers):
        perturb(learner, seed, 0.1 if learner.roles[role].spec.model.lora else 0.02, role)
    return learner


def twins(
    ranks,
    folder,
    zero,
    hydra=False,
    lora=True,
    dtype="auto",
    heads=(),
    wide=None,
    kept_whole=64,
    decay=1.0,
    **train,
):
    """The same roles on one rank of plain torch, and on all of `ranks`."""
    # A larger epsilon keeps Adam from magnifying the rounding of gradients near 0.
    train = TrainSettings(
        **{"microbatch_tokens": 60, "weight_decay": 0.1, "adam_epsilon": 1e-4, "learning_rate": 0.01} | train
    )
    model = model_settings(
        folder, LoraSettings(rank=4, target_modules=lora) if isinstance(lora, list) else lora, dtype
    )
    specs = [RoleSpec("policy", model, ("logprobs", *heads), train, head=wide or Head())]
    if hydra:
        critic = train.model_copy(update={"max_grad_norm": 0.3, "learning_rate": 0.003})
        specs += [
            RoleSpec("critic", model, ("values",), critic),
            RoleSpec("reference", model, ("logprobs",), decay=decay),
        ]
    # As in a real model, only vectors are kept whole, and gradients leave during the backward pass.
    scaled_down = {"stage3_param_persistence_threshold": kept_whole, "reduce_bucket_size": 2000}
    zero = LearnerSettings(**zero, deepspeed={"zero_optimization": scaled_down})
    groups = LocalGroup(build(None, specs, train, None)), run(ranks.attach(build, specs, train, zero))
    sides = zip(groups, (1, zero.sequence_parallel), strict=True)
    return [{e.name: RemoteRole(group, e, sequence_parallel=split) for e in specs} for group, split in sides]


def critic_batch(episodes):
    for episode in episodes:
        episode.values, episode.returns = np.zeros_like(episode.advantages), episode.advantages
    loss = partial(value_loss, value_clip=None)
    return Minibatch([Objective("critic", frozenset({"values"}), loss, {(each,): 0.1 for each in episodes})])


def update_and_look(learner, role, share, rate):
    learner.accumulate_gradient(role, share)
    gradients = {name: each.clone() for name, each in learner.optimizers[role].gradients().items()}
    return gradients, learner.optimizers[role].step(rate)


def update(role, batch, shares=None):
    """Returns the gradient before clipping, and its norm."""
    members = role.workers.members
    count = len(members) // role.sequence_parallel
    shares = shares if shares and count == 2 else partition_batch(batch.examples, count)
    shares = [share for share in shares for _ in range(role.sequence_parallel)]

    async def on_all():
        arguments = [(role.spec.name, batch.share(share), role.learning_rate(1)) for share in shares]
        return await asyncio.gather(
            *(one.call(update_and_look, *own) for one, own in zip(members, arguments, strict=True))
        )

    return run(on_all())[0]


def _state(learner, role):
    return {key: tensor.clone() for key, tensor in whole_state(learner.optimizers[role]).items()}


def state(role):
    return run(role.workers.call(_state, role.spec.name))


def weights(role):
    return {key: tensor for key, tensor in state(role).items() if "/" not in key}


def assert_same_training(one, many, batches, tolerance=1e-4):
    """Three steps: dealt by cost, then uneven, then with one rank empty."""
    start = {name: weights(one[name]) for name in batches}
    for cut in (None, 2, 0):
        for name, batch in batches.items():
            shares = None if cut is None else [batch.examples[:cut], batch.examples[cut:]]
            (expected, norm), (actual, own_norm) = update(one[name], batch), update(many[name], batch, shares)
            assert relative_error(actual, expected) < tolerance
            assert (
                own_norm == pytest.approx(norm, rel=tolerance)
                and norm > one[name].spec.training.max_grad_norm
            )
    for name in batches:
        moves = [
            {key: each - start[name][key] for key, each in weights(side[name]).items()}
            for side in (many, one)
        ]
        assert relative_error(*moves) < 10 * tolerance
        assert relative_error(weights(many[name]), weights(one[name])) < tolerance


@stages
@pytest.mark.parametrize("lora", [True, False])
def test_grpo_is_the_same_on_two_ranks(ranks, model_folder, stage, lora):
    one, many = twins(ranks, model_folder("qwen3"), {"zero_stage": stage}, lora=lora)
    assert_same_training(one, many, {"policy": policy_batch(branching_episodes(), correction="none")})


@stages
@pytest.mark.parametrize("checkpointing", [False, True])
def test_hydra_ppo_is_the_same_and_its_roles_stay_apart(ranks, model_folder, stage, checkpointing):
    one, many = twins(
        ranks, model_folder(), {"zero_stage": stage}, hydra=True, activation_checkpointing=checkpointing
    )
    episodes = branching_episodes()
    batches = {
        "critic": critic_batch(episodes),
        "policy": policy_batch(episodes, correction="none", entropy_coef=0.1),
    }
    anchor = np.concatenate(run(many["reference"].read(episodes, "logprobs")))
    assert_same_training(one, many, batches)
    for stepping, resting in (("critic", "policy"), ("policy", "critic")):
        before = state(many[resting])
        update(many[stepping], batches[stepping])
        assert all(torch.equal(each, before[key]) for key, each in state(many[resting]).items())
    assert np.array_equal(np.concatenate(run(many["reference"].read(episodes, "logprobs"))), anchor)
    np.testing.assert_allclose(
        np.concatenate(run(one["reference"].read(episodes, "logprobs"))), anchor, atol=1e-4
    )


@pytest.mark.parametrize(
    ("architecture", "lora", "zero"),
    [
        ("llama", False, {"zero_stage": 1, "offload_optimizer": True}),
        ("llama", True, {"zero_stage": 2, "offload_optimizer": True}),
        ("llama", False, {"zero_stage": 3, "offload_optimizer": True, "offload_parameters": True}),
        ("llama", True, {"zero_stage": 3, "offload_parameters": True}),
        ("llama", ["lm_head"], {"zero_stage": 3}),
        ("gpt2", True, {"zero_stage": 3}),
        ("qwen2_moe", False, {"zero_stage": 3}),
        ("gpt_oss", True, {"zero_stage": 3}),
        ("qwen3_5", False, {"zero_stage": 3}),
        ("qwen3_next", True, {"zero_stage": 3}),
        ("nemotron_h", True, {"zero_stage": 3}),
        ("mamba", True, {"zero_stage": 3}),
        ("qwen3_5_moe_vl", False, {"zero_stage": 3}),
        ("qwen3_vl", True, {"zero_stage": 3}),
        ("gemma3_vl", True, {"zero_stage": 3, "offload_parameters": True}),
        ("smolvlm", False, {"zero_stage": 2}),
    ],
)
def test_offloading_and_other_architectures_change_nothing(ranks, model_folder, architecture, lora, zero):
    # At a higher rate, the recurrent model magnifies the two sides' rounding some twentyfold with each step.
    one, many = twins(ranks, model_folder(architecture), zero, lora=lora, learning_rate=1e-3)
    episodes = branching_episodes(model_folder(architecture))
    assert_same_training(one, many, {"policy": policy_batch(episodes, correction="none")})


@pytest.mark.parametrize("lora", [False, LoraSettings(rank=4, experts=True)], ids=["whole", "experts"])
def test_shards_replay_routes(ranks, model_folder, lora):
    one, many = twins(ranks, model_folder("qwen2_moe"), {"zero_stage": 3}, lora=lora, learning_rate=1e-3)
    episodes = branching_episodes()
    for sequence in (each for episode in episodes for each in episode.sequences):
        offsets = np.array([[0, 1], [2, 3]])  # by layer and choice
        routes = (np.roll(sequence.token_ids, 1)[:, None, None] + offsets) % 4 + 1
        sequence.arrays[ROUTES] = routes.astype(np.int16)
    assert_same_training(one, many, {"policy": policy_batch(episodes, correction="none")})


@stages
def test_ranks_may_differ_in_which_losses_they_have(ranks, model_folder, stage):
    one, many = twins(ranks, model_folder(), {"zero_stage": stage}, heads=["values"])
    episodes = branching_episodes()
    batch = Minibatch(
        critic_batch(episodes).objectives + policy_batch(episodes[:2], correction="none").objectives
    )
    assert_same_training(one, many, {"policy": batch})
    expected, actual = (run(side["policy"].update(batch, 1)) for side in (one, many))
    assert actual.metrics == {name: pytest.approx(pair, rel=1e-3) for name, pair in expected.metrics.items()}
    np.testing.assert_allclose(np.concatenate(actual.logprobs), np.concatenate(expected.logprobs), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "stage"), [("hydra_sft", 3), ("dpo", 3), ("value_model", 2), ("reward_model", 1)]
)
def test_the_offline_stages_are_the_same_with_their_pairs_kept_together(ranks, recipe, pairs, name, stage):
    settings = load_recipe(recipe, [f"algorithm={name}", f"data={pairs}", "rewards=[]", "eval=null"])
    episodes = [
        each for n, row in enumerate(make_plan(settings).training.rows[:5]) for each in row.as_group(n)
    ]
    for episode in episodes:
        episode.reference_logprobs = np.full(episode.action_count, -4.0, np.float32)
    heads = [] if name == "dpo" else ["values", "score"]
    one, many = twins(ranks, settings.model.path, {"zero_stage": stage}, heads=heads, max_grad_norm=0.01)
    assert_same_training(one, many, {"policy": Minibatch(stage_objectives(episodes, settings.algorithm))})


@stages
@pytest.mark.parametrize("lora", [True, False])
def test_bf16_keeps_fp32_state_and_skips_a_gradient_that_is_not_finite(ranks, model_folder, stage, lora):
    one, many = twins(
        ranks, model_folder(), {"zero_stage": stage}, lora=lora, dtype="bfloat16", heads=["values"]
    )
    episodes, before = branching_episodes(), state(many["policy"])
    assert not math.isfinite(run(many["policy"].update(policy_batch(episodes[:1], [math.inf]), 1)).grad_norm)
    assert all(torch.equal(each, before[key]) for key, each in state(many["policy"]).items())
    batch = Minibatch(
        critic_batch(episodes).objectives + policy_batch(episodes, correction="none").objectives
    )
    assert relative_error(update(many["policy"], batch)[0], update(one["policy"], batch)[0]) < 0.05
    after = weights(many["policy"])
    assert relative_error(after, weights(one["policy"])) < 0.02
    assert all(
        each.dtype == torch.float32 and not torch.equal(each, each.bfloat16().float())
        for each in after.values()
    )


@stages
@pytest.mark.parametrize("from_many", [True, False])
def test_a_checkpoint_resumes_on_another_number_of_ranks(ranks, model_folder, tmp_path, stage, from_many):
    sides = twins(ranks, model_folder(), {"zero_stage": stage}, hydra=True)
    saver, loader = reversed(sides) if from_many else sides
    episodes = branching_episodes()
    batches = {"policy": policy_batch(episodes, correction="none"), "critic": critic_batch(episodes)}
    for name in ("policy", "critic", "critic"):
        update(saver[name], batches[name])
    for side in sides:
        run(side["policy"].workers.call(Learner.sleep))
        run(side["policy"].workers.call(Learner.wake))
    run(saver["policy"].workers.call(Learner.save_state, tmp_path))
    run(saver["policy"].workers.call(Learner.finish_saving))
    run(loader["policy"].workers.call(Learner.load_state, tmp_path))
    for name in batches:
        saved, restored = state(saver[name]), state(loader[name])
        assert saved.keys() == restored.keys() and all(
            torch.equal(each, saved[key]) for key, each in restored.items()
        )
    assert_same_training(*sides, batches)


def offload_and_back(learner):
    """What a sleep does on a GPU. Returns the bytes that the moments held in it, and those that they hold."""
    moments = learner._backend.moments()
    (offload := Offload(moments)).to_host()
    asleep = sum(each.untyped_storage().nbytes() for each in moments)
    offload.to_device()
    first = vars(learner).setdefault("first_moments", moments)
    assert all(earlier is each for earlier, each in zip(first, moments, strict=True))
    return asleep, sum(each.untyped_storage().nbytes() for each in moments)


@stages
@pytest.mark.parametrize(("lora", "dtype"), [(True, "float32"), (False, "bfloat16")])
def test_training_goes_on_unchanged_after_the_moments_were_offloaded(ranks, model_folder, stage, lora, dtype):
    rested, awake = (
        twins(ranks, model_folder(), {"zero_stage": stage}, lora=lora, dtype=dtype)[1]["policy"]
        for _ in range(2)
    )
    batch = policy_batch(branching_episodes()[:4], correction="none")
    for _ in range(2):
        update(rested, batch), update(awake, batch)
        asleep, held = run(rested.workers.call(offload_and_back))
        assert asleep == 0 and held >= 4 * run(rested.workers.call(Learner.summary)).trained_parameters
    expected = state(awake)
    assert all(torch.equal(each, expected[key]) for key, each in state(rested).items())


def test_three_ranks_that_divide_no_weight_evenly(runtime, model_folder):
    three = run(runtime.start("three", ResourceSpec(workers=3, collective=True), object))
    one, many = twins(three, model_folder(), {"zero_stage": 3}, lora=False)
    batch = policy_batch(branching_episodes(), correction="none")
    assert relative_error(update(many["policy"], batch)[0], update(one["policy"], batch)[0]) < 1e-4


def test_four_ranks_that_hold_the_base_twice(runtime, model_folder):
    four = run(runtime.start("four", ResourceSpec(workers=4, collective=True), object))
    zero, batch = {"zero_stage": 3, "base_shards": 2}, policy_batch(branching_episodes(), correction="none")
    # At 256 the adapters stay whole too.
    for dtype, tolerance, size in (("float32", 1e-4, 64), ("float32", 1e-4, 256), ("bfloat16", 0.05, 256)):
        options = {"dtype": dtype, "kept_whole": size, "activation_checkpointing": True}
        one, many = twins(four, model_folder("qwen3"), zero, **options)
        for _ in range(2):
            assert (
                relative_error(update(many["policy"], batch)[0], update(one["policy"], batch)[0]) < tolerance
            )
    embedding = run(
        many["policy"].workers.call(lambda own: own.backbone.model.lm_head.weight.ds_tensor.numel())
    )
    assert embedding == (tiny.VOCABULARY + 9) * 32 // 2


def fused_passes(learner, episodes):
    """The names of our own backward functions that a pass goes through."""
    forward = learner.roles["policy"].forward(episodes, frozenset({"logprobs"}), 1.0)
    seen, waiting = set(), [forward.outputs["logprobs"].grad_fn]
    while waiting:
        seen.add(node := waiting.pop())
        waiting += {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
    return sorted(node.name() for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction))


@pytest.mark.parametrize("stage", [1, 2])
def test_below_stage_3_ranks_run_the_fused_layers(ranks, model_folder, stage):
    episodes = branching_episodes()[:1]
    sides = twins(ranks, model_folder("qwen2"), {"zero_stage": stage})
    one, many = (
        [n for n in run(side["policy"].workers.call(fused_passes, episodes)) if "Fused" in n]
        for side in sides
    )
    assert many == one and len(many) >= 8  # four in each layer


def whole_after_an_update(_, folder):
    spec = RoleSpec("policy", model_settings(folder), ("logprobs",), TrainSettings())
    with patch.object(config, "_LEAST_KEPT_WHOLE", 0):  # all of a tiny model is below DeepSpeed's default
        learner = build(None, [spec], TrainSettings(), LearnerSettings(zero_stage=3))
    batch, reads = policy_batch(branching_episodes(), correction="none"), []
    for _ in range(2):
        reads.append(np.concatenate(learner.update("policy", batch, 0.01).logprobs))
    # Looked at now, since a pass without a gradient leaves whole what DeepSpeed has prefetched.
    matrices = {name: each for name, each in learner.backbone.model.named_parameters() if "norm" not in name}
    misplaced = [name for name, each in matrices.items() if ("lora_" in name) != (each.numel() > 0)]
    return misplaced, [*reads, np.concatenate(learner.forward_only("policy", batch.episodes, "logprobs"))]


def test_under_zero_3_adapters_stay_whole_between_passes_and_follow_their_updates(ranks, model_folder):
    misplaced, reads = run(ranks.call(whole_after_an_update, model_folder()))
    assert misplaced == []
    one, _ = twins(ranks, model_folder(), {"zero_stage": 1}, weight_decay=0.0, adam_epsilon=1e-8)
    batch = policy_batch(branching_episodes(), correction="none")
    expected = [np.concatenate(run(one["policy"].update(batch, 1)).logprobs) for _ in reads]
    np.testing.assert_allclose(reads, expected, atol=0.01)
    assert np.abs(np.diff(expected, axis=0)).mean() > 0.1


def in_small_files(learner, folder):
    saving.FILE_BYTES = 20_000
    learner.save_model("policy", folder, True, {})


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [("llama", True), ("qwen3", False), ("qwen2_moe", False), ("qwen3_5_moe_vl", False)],
)
def test_stock_libraries_load_what_shards_save(ranks, model_folder, tmp_path, architecture, lora):
    _, many = twins(ranks, model_folder(architecture), {"zero_stage": 3}, lora=lora)
    run(many["policy"].workers.call(in_small_files, tmp_path))
    assert lora or len(list(tmp_path.glob("model-*"))) > 1
    stock, episodes = stock_model(tmp_path, model_folder(architecture)), branching_episodes()
    for episode, ours in zip(episodes, run(many["policy"].read(episodes, "logprobs")), strict=True):
        np.testing.assert_allclose(ours, stock_logprobs(stock, episode).detach(), atol=2e-4)


def test_an_earlier_stages_adapter_is_continued_merged_or_frozen_on_shards(ranks, offline):
    episodes, zero = branching_episodes(), {"zero_stage": 3}
    for lora in (True, False):
        one, many = twins(ranks, offline("sft"), zero, lora=lora)
        assert_same_training(one, many, {"policy": policy_batch(episodes, correction="none")})
    spec = RoleSpec(
        "reward", model_settings(offline("reward_model", "model.lora=null"), lora=False), ("score",)
    )
    judged = [Episode("task", each.group, 0, transcript=each.inputs[0]) for each in episodes]
    groups = (
        LocalGroup(build(None, [spec], TrainSettings(), None)),
        run(ranks.attach(build, [spec], TrainSettings(), LearnerSettings(**zero))),
    )
    np.testing.assert_allclose(*(run(RemoteRole(group, spec).scores(judged)) for group in groups), atol=1e-4)
    first, second = (run(group.call(Learner.starting_points)) for group in groups)
    assert first == second


def classifier(_, folder, zero):
    return Classifier(model_settings(folder), None, 100, make_backend(zero))


def test_a_sharded_classifier_scores_as_a_whole_one(ranks, tmp_path):
    folder = tiny.save_classifier(tmp_path, "bert", num_labels=1)
    judged = [Episode("task", each.group, 0, transcript=each.inputs[0]) for each in branching_episodes()]
    sharded = RemoteClassifier(
        run(ranks.attach(classifier, folder, LearnerSettings(zero_stage=3))), ColocationScheduler()
    )
    for episodes in (judged, judged[:1]):
        np.testing.assert_allclose(
            run(sharded.scores(episodes)), classifier(None, folder, None).scores(episodes), atol=1e-4
        )


def watch_whole_weights(_, folder):
    """The largest share of the model that is whole at once, while it loads and while it trains."""
    seen, shares = set(), []

    def look(module, name=None, weight=None):
        if isinstance(weight, torch.nn.Parameter) and not weight.is_meta:
            seen.add(weight)
        shares.append(sum(each.untyped_storage().nbytes() for each in seen))

    passed = {
        "zero_optimization": {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}
    }
    with torch.nn.modules.module.register_module_parameter_registration_hook(look):
        spec = RoleSpec("policy", model_settings(folder, lora=False), ("logprobs",), TrainSettings())
        learner = Learner([spec], TrainSettings(), 1.0, 0, LearnerSettings(zero_stage=3, deepspeed=passed))
    kept = []
    with (
        torch.nn.modules.module.register_module_forward_hook(look),
        torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each),
    ):
        learner.update("policy", policy_batch(branching_episodes()[:1]), 0.01)
    # A view that autograd keeps would hold a weight's memory after ZeRO has let go of it.
    views = [each for each in kept if isinstance(each._base, torch.nn.Parameter)]
    return max(shares) / (4 * learner.summary().held_parameters), len(views)


def test_under_zero_3_the_model_is_never_whole(ranks, tmp_path):
    share, views = run(
        ranks.call(watch_whole_weights, tiny.save_model("llama", tmp_path, num_hidden_layers=6))
    )
    assert 0 < share < 0.15 and views == 0


@pytest.mark.parametrize("stage", [2, 3])
def test_written_text_and_a_head_with_targets_are_the_same(ranks, model_folder, stage):
    wide = archer.critic(None).head
    one, many = twins(ranks, model_folder(), {"zero_stage": stage}, heads=["values"], wide=wide)
    *sampled, text = branching_episodes()
    mix = Objective("text", frozenset({"logprobs"}), text_loss, {(text,): 0.3}, is_written=True)
    batch = Minibatch(
        [mix, *critic_batch(sampled).objectives, *policy_batch(sampled, correction="none").objectives]
    )
    assert_same_training(one, many, {"policy": batch})
    before = weights(many["policy"])["score.weight"]
    for side in (one, many):
        run(side["policy"].update(batch, 1))
    after = weights(many["policy"])["score.weight"]
    torch.testing.assert_close(after, weights(one["policy"])["score.weight"], atol=1e-4, rtol=0)
    torch.testing.assert_close(after[4:], before[4:].lerp(after[:4], 0.1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_moving_adapter_is_the_same(ranks, model_folder, stage):
    found, batch = [], policy_batch(episodes := branching_episodes(), correction="none")
    for side in twins(ranks, model_folder(), {"zero_stage": stage}, hydra=True, decay=0.5):
        for step in (1, 2, 3):
            run(side["policy"].update(batch, step))
            run(side["reference"].follow(side["policy"]))
        found.append(np.concatenate(run(side["reference"].read(episodes, "logprobs"))))
    np.testing.assert_allclose(*found, atol=1e-3)


def test_moving_whole_weights_are_the_same_under_zero_3(ranks, model_folder):
    train, model, episodes = TrainSettings(), model_settings(model_folder(), None), branching_episodes()
    trained = RoleSpec("policy", model, ("logprobs",), train)
    policy = RemoteRole(LocalGroup(build(None, [trained], train, None)), trained)
    moving = RoleSpec("reference", model, ("logprobs",), decay=0.0)
    reference = RemoteRole(run(ranks.attach(build, [moving], train, LearnerSettings(zero_stage=3))), moving)
    sent = run(policy.workers.call(Learner.buckets, "policy", 4096))
    for index in range(len(sent)):
        bucket = run(policy.workers.call(Learner.weights, "policy", 0, sent, index))

        async def on_all(bucket=bucket):
            await asyncio.gather(*(each.call(Learner.follow, bucket) for each in reference.workers.members))

        run(on_all())
    found = (np.concatenate(run(each.read(episodes, "logprobs"))) for each in (policy, reference))
    np.testing.assert_allclose(*found, atol=1e-4)
