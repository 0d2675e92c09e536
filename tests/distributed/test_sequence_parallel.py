"""Passes that are split over real ranks, beside one rank."""

import numpy as np
import pytest
import torch

from rlhf.algorithms.methods.distillation import distillation_objective
from rlhf.algorithms.methods.preferences import pair_objective
from rlhf.algorithms.objective import Minibatch
from rlhf.cluster.group import ResourceSpec
from rlhf.cluster.local import LocalGroup
from rlhf.episode import Episode
from rlhf.errors import InputError
from rlhf.learning.learner import Learner
from rlhf.models.experts import ROUTES
from rlhf.models.role import RoleSpec
from rlhf.planning.plan import make_plan
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.models import LoraSettings
from rlhf.recipe.train import TrainSettings
from rlhf.training.remote_role import RemoteRole
from tests import tiny
from tests.distributed.test_zero import assert_same_training, critic_batch, run, runtime, twins  # noqa: F401
from tests.helpers import branching_episodes, episode_of, model_settings, policy_batch, reply_of


@pytest.fixture(scope="module")
def groups(runtime):  # noqa: F811
    return {
        n: run(runtime.start(f"{n} ranks", ResourceSpec(workers=n, collective=True), object)) for n in (2, 4)
    }


# The tiny models have 4 heads and 2 KV heads, so 4 ranks have to share those.
LAYOUTS = pytest.mark.parametrize(
    ("workers", "split", "stage"),
    [(2, 2, 1), (2, 2, 3), (4, 4, 2), (4, 4, 3), (4, 2, 1), (4, 2, 2), (4, 2, 3)],
)


@LAYOUTS
def test_grpo_and_ppo_with_windows_and_branches(groups, model_folder, workers, split, stage):
    zero, episodes = {"zero_stage": stage, "sequence_parallel": split}, branching_episodes()
    one, many = twins(groups[workers], model_folder("gemma2"), zero, hydra=True, learning_rate=1e-3)
    policy = policy_batch(episodes, correction="none", entropy_coef=0.1)
    assert_same_training(one, many, {"policy": policy, "critic": critic_batch(episodes)})
    for role, output in (("reference", "logprobs"), ("critic", "values"), ("policy", "hidden")):
        expected, actual = (np.concatenate(run(side[role].read(episodes, output))) for side in (one, many))
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    expected, actual = (run(side["policy"].update(policy, 1)) for side in (one, many))
    assert actual.metrics == {
        k: pytest.approx(pair, rel=1e-3, abs=1e-4) for k, pair in expected.metrics.items()
    }


@LAYOUTS
def test_dpo_on_whole_weights(groups, recipe, pairs, workers, split, stage):
    settings = load_recipe(recipe, ["algorithm=dpo", f"data={pairs}", "rewards=[]", "eval=null"])
    episodes = [
        each for n, row in enumerate(make_plan(settings).training.rows[:5]) for each in row.as_group(n)
    ]
    for episode in episodes:
        episode.reference_logprobs = np.full(episode.action_count, -4.0, np.float32)
    zero = {"zero_stage": stage, "sequence_parallel": split}
    options = {
        "lora": False,
        "max_grad_norm": 0.01,
        "learning_rate": 1e-3,
        "activation_checkpointing": stage > 1,
    }
    one, many = twins(groups[workers], settings.model.path, zero, **options)
    assert_same_training(one, many, {"policy": Minibatch([pair_objective(episodes, settings.algorithm)])})


@pytest.mark.parametrize(("split", "stage"), [(1, 3), (2, 2)])
def test_distillation_on_the_top_tokens_with_whole_modules(groups, model_folder, split, stage):
    lora = LoraSettings(rank=4, alpha=8, modules_to_save=["lm_head", "norm"])
    zero, episodes = {"zero_stage": stage, "sequence_parallel": split}, branching_episodes()
    one, many = twins(
        groups[4], model_folder("qwen2_moe"), zero, lora=lora, learning_rate=1e-3, max_grad_norm=0.01
    )
    expected, actual = (run(side["policy"].read(episodes, "top_tokens")) for side in (one, many))
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=1e-3)
    for episode, top in zip(episodes, expected, strict=True):
        episode.listed_tokens, episode.teacher_logprobs = top[:, 0].astype(np.int32), top[:, 1] - 1
    settings = AlgorithmSettings(name="distill", distill={"top_k": 1})
    assert_same_training(one, many, {"policy": Minibatch([distillation_objective(episodes, settings, 8)])})


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen2_moe", "gemma4", "gpt2"])
def test_sinks_routes_and_other_layouts(groups, model_folder, architecture):
    zero, episodes = {"zero_stage": 2, "sequence_parallel": 4}, branching_episodes()
    for sequence in (each for e in episodes for each in e.sequences) if architecture == "qwen2_moe" else ():
        routes = (np.roll(sequence.token_ids, 1)[:, None, None] + np.array([[0, 1], [2, 3]])) % 4 + 1
        sequence.arrays[ROUTES] = routes.astype(np.int16)
    one, many = twins(groups[4], model_folder(architecture), zero, lora=False, learning_rate=1e-3)
    assert_same_training(one, many, {"policy": policy_batch(episodes, correction="none")})


def frozen(_, spec, split):
    return Learner([spec], TrainSettings(), 1.0, 0, None, None, split)


def test_a_frozen_role_of_its_own_needs_no_deepspeed(groups, offline):
    spec = RoleSpec("reward", model_settings(offline("reward_model")), ("score",))
    judged = [Episode("task", each.group, 0, transcript=each.inputs[0]) for each in branching_episodes()]
    one = RemoteRole(LocalGroup(frozen(None, spec, 1)), spec)
    many = RemoteRole(run(groups[4].attach(frozen, spec, 2)), spec, sequence_parallel=2)
    for episodes in (judged, judged[:1]):
        np.testing.assert_allclose(run(many.scores(episodes)), run(one.scores(episodes)), atol=1e-4)


def activation_bytes(learner, batch):
    """The peak of what torch allocates in a forward and a backward pass."""
    learner.accumulate_gradient("policy", batch)  # it makes the gradients' own buffers
    with torch.profiler.profile(profile_memory=True) as profile:
        learner.accumulate_gradient("policy", batch)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return int(np.cumsum([each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())]).max())


def largest(learner, batch):
    torch.distributed.all_reduce(
        peak := torch.tensor(activation_bytes(learner, batch)), torch.distributed.ReduceOp.MAX
    )
    return int(peak)


def test_a_rank_holds_its_share_of_a_long_episodes_activations(groups, tmp_path):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_hidden_layers": 4,
        "max_position_embeddings": 4096,
    }
    folder = tiny.save_model("llama", tmp_path, **sizes)
    tokens = np.random.default_rng(0).integers(4, 40, 4096)
    episode = episode_of(tokens[:512], reply_of(tokens[512:]))
    episode.advantages = np.ones(episode.action_count, np.float32)
    batch, shares = policy_batch([episode], correction="none"), {}
    for ranks in (2, 4):
        one, many = twins(groups[ranks], folder, {"zero_stage": 2, "sequence_parallel": ranks})
        whole = run(one["policy"].workers.call(activation_bytes, batch))
        shares[ranks] = run(many["policy"].workers.call(largest, batch)) / whole
    print(f"A rank holds {shares[2]:.2f} of one rank's activations with 2, and {shares[4]:.2f} with 4.")
    assert shares[2] <= 0.6 and shares[4] <= 0.35


@pytest.mark.parametrize(
    ("architecture", "learner", "reason"),
    [
        ("llama", "workers: 3, sequence_parallel: 2", "should divide the 3 workers"),
        ("llama", "workers: 3, sequence_parallel: 3", "4 attention heads do not divide"),
        ("qwen3_5", "workers: 2, sequence_parallel: 2", "recurrent layers"),
        ("qwen3_vl", "workers: 2, sequence_parallel: 2", "vision tower"),
        ("bloom", "workers: 2, sequence_parallel: 2", "attention cannot be replaced"),
    ],
)
def test_what_cannot_be_split_is_refused(recipe, model_folder, architecture, learner, reason):
    with pytest.raises(InputError, match=reason):
        make_plan(
            load_recipe(
                recipe, [f"model.path={model_folder(architecture)}", f"cluster.learner={{{learner}}}"]
            )
        )
