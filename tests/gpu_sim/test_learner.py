"""The learner on the simulated device: its host waits, its kernels and its memory."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from rlhf.algorithms.critics import critic_design, critic_objective
from rlhf.algorithms.methods import alol, archer, dqo, gere, oreal
from rlhf.algorithms.minibatches import policy_objective
from rlhf.algorithms.objective import Head, Minibatch, Objective
from rlhf.cluster.weight_sync import WeightSync
from rlhf.learning.backends import make_backend
from rlhf.learning.learner import Learner
from rlhf.models.role import RoleSpec
from rlhf.models.token_budget import GpuSharing
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.models import CriticSettings
from rlhf.recipe.train import TrainSettings
from rlhf.rewards.classifier import Classifier
from rlhf.tracking.usage import Meter
from tests import tiny
from tests.helpers import (
    episode_of,
    model_settings,
    relative_error,
    reply_of,
    stage_objectives,
    tokens,
    train,
)

MAX_WAITS = 10
SHORT_RUN = ("train.steps=2", "eval=null", "rollout.prompts_per_step=1", "rollout.max_new_tokens=3")


def learner_of(folder, head=None, sharing=None, **train):
    """One role that can serve every loss."""
    train = TrainSettings(**train)
    outputs = ("logprobs", "values", "score")
    spec = RoleSpec("policy", model_settings(folder), outputs, train, head=head or Head())
    return Learner([spec], train, 1.0, 0, sharing=sharing)


def annotated_episodes(count):
    """Pairs with two turns each, and all that any loss asks of them."""
    random, episodes = np.random.default_rng(0), []
    for group in range(count // 2):
        prompt = tokens(random, 2)
        for sample in range(2):
            episode = episode_of(
                prompt, reply_of(tokens(random, 1 + group % 2)), group, sample, random.random()
            )
            episode.add_turn(episode.inputs[0], reply_of(tokens(random, 1)))
            rows = random.normal(size=(5, episode.action_count)).astype(np.float32)
            episode.advantages, episode.reference_logprobs, episode.values, episode.returns = rows[:4]
            episode.old_logprobs, episode.transcript = rows[4] - 3 if group else None, episode.inputs[0]
            episode.notes = {"is_right": bool(sample), "band": np.zeros((2, episode.action_count, 32))}
            episodes.append(episode)
    return episodes


def policy(**parts):
    return lambda episodes: [policy_objective(episodes, AlgorithmSettings(name="grpo", **parts), 8)]


def critic(**parts):
    algorithm = AlgorithmSettings(name="ppo", advantage="gae")
    return lambda episodes: [critic_objective(episodes, algorithm, CriticSettings(**parts))]


def offline(name):
    return lambda episodes: stage_objectives(episodes, AlgorithmSettings(name=name))


def method(loss, *reads):
    return lambda episodes: [Objective("method", frozenset(reads), loss, dict.fromkeys(zip(episodes), 0.1))]


OBJECTIVES = {
    "grpo": policy(kl_coef=0.1),
    "entropy": policy(entropy_coef=0.1, correction="sequence_masked"),
    "gspo": policy(loss="gspo", correction="sequence_truncated"),
    "turns": policy(ratio_per="turn"),
    "critic": critic(),
    "hl_gauss": critic(loss="hl_gauss"),
    **{
        name: offline(name)
        for name in ("sft", "dpo", "reward_model", "hydra_sft", "value_model", "success_model")
    },
    "alol": method(partial(alol.alol_loss, settings=AlgorithmSettings(name="alol")), "logprobs"),
    "archer": method(partial(archer.transition_loss, gamma=0.9), "head", "head_after"),
    "dqo": method(partial(dqo.q_loss, beta=0.1), "logprobs"),
    "gere": method(gere.margin_loss, "hidden"),
    "oreal": method(oreal.scorer_loss, "values"),
}
HEADS = {
    "archer": archer.critic(None).head,
    "hl_gauss": critic_design(AlgorithmSettings(name="ppo"), CriticSettings(loss="hl_gauss")).head,
}


def counts_of_updates(gpu, learner, objectives):
    """The waits and the kernels in an update of 8 episodes, and in one of 128."""
    counts = []
    for count in (8, 128):
        gpu.reset()
        update = learner.update("policy", Minibatch(objectives(annotated_episodes(count))), 1e-3)
        assert 0 < update.grad_norm < np.inf
        counts.append((gpu.waits.total(), gpu.kernels))
    return zip(*counts, strict=True)


@pytest.mark.parametrize("head", [None, *HEADS])
def test_an_updates_waits_and_kernels_do_not_grow_with_its_episodes(gpu, model_folder, head):
    learner = learner_of(model_folder(), HEADS.get(head))
    for name in [head] if head else sorted(OBJECTIVES.keys() - HEADS):
        waits, kernels = counts_of_updates(gpu, learner, OBJECTIVES[name])
        assert waits[1] == waits[0] <= MAX_WAITS, (name, gpu.summary())
        assert kernels[1] <= kernels[0], name


def test_a_users_loss_adds_no_wait(gpu, model_folder, tmp_path):
    (tmp_path / "mine.py").write_text("def loss(new, old, gain, _): return -(new - old).exp() * gain")
    waits, _ = counts_of_updates(gpu, learner_of(model_folder()), policy(loss=f"{tmp_path}/mine.py:loss"))
    assert waits[1] == waits[0] <= MAX_WAITS, gpu.summary()


def test_results_are_read_once_however_many_passes_there_are(gpu, model_folder):
    learner, episodes = learner_of(model_folder(), microbatch_tokens=20), annotated_episodes(16)
    batch = Minibatch(OBJECTIVES["grpo"](episodes))
    for work, reads in (
        (partial(learner.update, "policy", batch, 1e-3), 3),  # metrics, log-probabilities, gradient norm
        (partial(learner.forward_only, "policy", episodes, "logprobs"), 1),
        (partial(learner.forward_only, "policy", episodes, "score"), 1),
    ):
        gpu.reset()
        work()
        assert gpu.waits.total() == reads, gpu.summary()


def test_a_classifier_reads_its_scores_once(gpu, tmp_path):
    settings = model_settings(tiny.save_classifier(tmp_path, "bert", num_labels=3))
    classifier, episodes = Classifier(settings, 1, 20, make_backend(None)), annotated_episodes(16)
    gpu.reset()
    scores = classifier.scores(episodes)
    # Stock transformers also reads each pass's mask, to see whether it has any padding.
    assert sorted(gpu.waits.values()) == [1, 4] and all(site.startswith("read") for site in gpu.waits)
    assert scores == pytest.approx([classifier.scores([each])[0] for each in episodes], abs=0.02)


def test_the_token_budget_follows_the_memory_that_is_free_at_the_first_pass(gpu, model_folder, capsys):
    def budget(free_mib, **sharing):
        gpu.total_bytes = 2**31
        learner = learner_of(model_folder(), sharing=GpuSharing(**sharing))
        for free in (free_mib, 1024):  # what is freed later changes nothing
            gpu.total_bytes = gpu.allocated_bytes + free * 2**20
            learner.forward_only("policy", annotated_episodes(2), "logprobs")
        return learner.budget.tokens

    assert budget(1024) == 32768
    assert capsys.readouterr().err.count("train.microbatch_tokens=32768, for 1.0 GiB") == 1
    assert 256 < budget(32, generator_overlaps=True) < budget(32) < 32768


def test_a_classifiers_budget_follows_free_memory_too(gpu, tmp_path):
    settings = model_settings(tiny.save_classifier(tmp_path, "bert", num_labels=1))
    roomy, tight = (Classifier(settings, None, None, make_backend(None)) for _ in range(2))
    assert roomy.token_budget == 32768
    gpu.total_bytes = gpu.allocated_bytes + 2**24
    assert 256 < tight.token_budget < 32768


def test_sleeping_frees_the_moments_with_one_wait_and_pins_memory_once(gpu, model_folder):
    rested, awake = learner_of(model_folder()), learner_of(model_folder())
    batch, pinned = Minibatch(OBJECTIVES["grpo"](annotated_episodes(4))), []
    moments = [each for key, each in rested.optimizers["policy"].state() if "exp_avg" in key]
    for _ in range(2):
        rested.update("policy", batch, 0.01), awake.update("policy", batch, 0.01)
        gpu.reset()
        rested.sleep(), rested.sleep()
        assert not any(each.untyped_storage().nbytes() for each in moments)
        rested.wake(), rested.wake()
        assert gpu.waits.total() == 1
        assert gpu.bytes_to_host == gpu.bytes_to_device == sum(each.nbytes for each in moments)
        pinned.append(gpu.pinned_allocations)
    assert pinned == [len(moments), 0]
    states = (dict(each.optimizers["policy"].state()) for each in (rested, awake))
    assert relative_error(*states) == 0


@pytest.mark.parametrize("other_learners", [False, True])
def test_a_learner_gives_its_cache_back_only_where_others_need_it(gpu, model_folder, other_learners):
    """The simulated allocator has no cache, so this can only see that it is asked."""
    learner = learner_of(model_folder(), sharing=GpuSharing(other_learners=other_learners))
    episodes = annotated_episodes(2)
    with patch.object(torch.cuda, "empty_cache") as empty_cache:
        learner.forward_only("policy", episodes, "values")
        learner.update("policy", Minibatch(OBJECTIVES["critic"](episodes)), 0.01)
    assert empty_cache.call_count == 2 * other_learners


@pytest.mark.parametrize("lora", ["{rank: 4}", "null"])
def test_in_one_process_weights_never_leave_the_device(gpu, recipe, monkeypatch, lora):
    send, moved = WeightSync.send, []

    async def counted(transfer, version):
        gpu.reset()
        await send(transfer, version)
        moved.append(gpu.bytes_to_host + gpu.bytes_to_device)

    monkeypatch.setattr(WeightSync, "send", counted)
    lines = train(
        recipe,
        *SHORT_RUN,
        f"model.lora={lora}",
        "model.dtype=float32",
        "cluster.bucket_mib=0.004",
        "algorithm.entropy_coef=0.1",
    )
    assert moved == [0, 0, 0]
    assert lines[0]["policy/grad_norm"] > 0 and lines[1]["policy/logprob_gap"] < 1e-3


def test_a_run_reports_speed_utilisation_and_each_roles_gpu_memory(gpu, recipe):
    *_, line = train(recipe, *SHORT_RUN, "algorithm=ppo", "rollout.samples_per_prompt=2")
    assert {key for key in line if key.startswith(("speed/", "memory/"))} == {
        *(f"speed/{role}/tokens_per_second" for role in ("generator", "policy", "critic")),
        *(f"speed/{role}/mfu" for role in ("policy", "critic")),
        *(f"memory/{role}/gpu_gib" for role in ("generator", "policy", "critic", "reference")),
    }
    assert 0 < line["speed/policy/mfu"] < 1
    assert line["memory/reference/gpu_gib"] < line["memory/policy/gpu_gib"]  # it keeps no activations


def test_roles_in_one_process_keep_their_own_peaks(gpu):
    device, before = torch.device("cuda", 0), gpu.allocated_bytes
    long, short = Meter(device), Meter(device)
    long.start()
    torch.empty(4096, dtype=torch.uint8, device=device)
    short.start()
    torch.empty(512, dtype=torch.uint8, device=device)
    short.stop(), long.stop()
    torch.empty(8192, dtype=torch.uint8, device=device)
    assert [each.report().gpu_bytes - before for each in (long, short)] == [4096, 512]
    assert not gpu.waits
