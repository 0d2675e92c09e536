"""On-policy distillation: its gradients against the stock model's exact KL, and whole runs."""

import numpy as np
import pytest
import torch

import rlhf
from rlhf.algorithms.methods.distillation import distillation_objective
from rlhf.algorithms.objective import Minibatch
from rlhf.checkpoint.saved_models import best_checkpoint
from rlhf.models.role import RoleSpec
from rlhf.recipe.algorithm import AlgorithmSettings
from tests import tiny
from tests.helpers import (
    assert_same_run,
    branching_episodes,
    episode_of,
    make_learner,
    model_settings,
    refusal,
    relative_error,
    reply_of,
    stock_model,
    stock_twin,
    train,
)
from tests.tiny import VOCABULARY


def distributions(model, episode):
    rows = [
        model(input_ids=torch.tensor(each.token_ids[None, :-1]).long()).logits[
            0, each.action_mask[1:], :VOCABULARY
        ]
        for each in episode.sequences
    ]
    return torch.cat(rows).log_softmax(-1)


def gradients(model):
    return {
        k.removeprefix("base_model.model.").replace(".default", ""): e.grad
        for k, e in model.named_parameters()
        if e.grad is not None
    }


@pytest.mark.parametrize("top_k", [3, VOCABULARY + 5])
def test_the_top_tokens_give_the_stock_models_kl_and_gradient(model_folder, tmp_path, top_k):
    folder, episodes = model_folder(), branching_episodes()
    teacher = RoleSpec("teacher", model_settings(folder), ("logprobs",), top_k=top_k)
    learner = make_learner(folder, others=[teacher], microbatch_tokens=64)
    for episode, top in zip(episodes, learner.forward_only("teacher", episodes, "top_tokens"), strict=True):
        episode.listed_tokens, episode.teacher_logprobs = top[:, 0].astype(np.int32), top[:, 1]
    settings = AlgorithmSettings(name="distill", distill={"top_k": top_k})
    update = learner.accumulate_gradient("policy", Minibatch([distillation_objective(episodes, settings, 8)]))

    student = stock_twin(learner, folder, tmp_path)
    own, theirs = (
        torch.cat([distributions(model, e) for e in episodes]).exp()
        for model in (student, stock_model(folder))
    )
    if top_k < VOCABULARY:
        top = theirs.topk(top_k).indices
        own, theirs = (
            torch.cat([e.gather(1, top), e.scatter(1, top, 0).sum(1, keepdim=True)], 1) for e in (own, theirs)
        )
    (kl := (own * (own / theirs.detach()).log()).sum(1).mean()).backward()
    assert update.metrics["distill/loss"][0] == pytest.approx(kl.item(), rel=1e-4)
    assert relative_error(learner.optimizers["policy"].gradients(), gradients(student)) < 1e-4


def test_over_all_tokens_the_sampled_estimate_is_the_exact_kl_with_its_gradient(model_folder, tmp_path):
    folder = model_folder()
    learner, student = (learner := make_learner(folder)), stock_twin(learner, folder, tmp_path)
    episodes = [episode_of([5, 6, 7], reply_of([token]), 0, token) for token in range(VOCABULARY)]
    own, theirs = (
        distributions(student, episodes[0])[0],
        distributions(stock_model(folder), episodes[0])[0].detach(),
    )
    for token, episode in enumerate(episodes):
        episode.sequences[0].logprobs[-1], episode.teacher_logprobs = (
            own[token].item(),
            theirs[token, None].numpy(),
        )
    objective = distillation_objective(
        episodes, AlgorithmSettings(name="distill", distill={"top_k": None}), 8
    )
    objective.weights.update(
        zip(zip(episodes), own.exp().tolist(), strict=True)
    )  # each as often as it is sampled
    update = learner.accumulate_gradient("policy", Minibatch([objective]))
    (kl := (own.exp() * (own - theirs)).sum()).backward()
    assert update.metrics["distill/loss"][0] == pytest.approx(kl.item(), rel=1e-4)
    assert relative_error(learner.optimizers["policy"].gradients(), gradients(student)) < 1e-4


@pytest.fixture
def distilling(offline):
    return "algorithm=distill", f"teacher={offline('sft', 'train.steps=40')}"


@pytest.mark.parametrize("top_k", ["null", 8])
def test_it_learns_with_no_reward_and_the_same_where_rewards_are_only_watched(
    recipe, distilling, top_k, tmp_path
):
    run = (
        *distilling,
        f"algorithm.distill.top_k={top_k}",
        "train.steps=25",
        "eval.every=0",
        "train.checkpoint_every=0",
    )
    alone = train(recipe, *run, "rewards=[]", f"output_dir={tmp_path}/alone")
    watched = train(recipe, *run, "algorithm.advantage=none")
    assert alone[-1]["distill/kl"] == watched[-1]["distill/kl"] < alone[1]["distill/kl"] / 2
    assert alone[-1]["eval/test/teacher_logprob"] > alone[0]["eval/test/teacher_logprob"]
    assert alone[-1]["eval/test/unscored"] == 0 and best_checkpoint(tmp_path / "alone")[1] == (
        "eval/test/teacher_logprob",
    )
    assert watched[-1]["eval/test/reward"] > watched[0]["eval/test/reward"] + 0.15


def test_its_teacher_may_have_a_worker_of_its_own_and_a_run_resumes(recipe, distilling, tmp_path, capsys):
    shared = train(recipe, *distilling, f"output_dir={tmp_path}/shared")
    assert "policy, teacher on one backbone" in capsys.readouterr().out
    train(recipe, *distilling, "teacher.placement=separate", "train.steps=2")
    train(recipe, *distilling, "teacher.placement=separate")
    assert "teacher in a worker of its own" in capsys.readouterr().out
    assert_same_run(tmp_path / "run", tmp_path / "shared")
    assert (
        shared[1]["policy/grad_norm"]
        != train(recipe, *distilling, "algorithm.advantage=none", f"output_dir={tmp_path}/none")[1][
            "policy/grad_norm"
        ]
    )


@pytest.mark.parametrize(
    "algorithm", [{"name": "distill", "distill": {"top_k": None}}, {"name": "ppo", "distill": {"top_k": 4}}]
)
def test_episodes_of_several_turns(settings, offline, algorithm):
    async def twice(task, policy):
        first = await policy.chat(task.messages)
        await policy.chat([*task.messages, first.message, {"role": "user", "content": "and now?"}])

    rewards = settings["rewards"] if algorithm["name"] == "ppo" else []
    changes = {
        "agent": twice,
        "algorithm": algorithm,
        "teacher": offline("sft", "train.steps=40"),
        "rewards": rewards,
    }
    lines = rlhf.read_run(
        rlhf.train(settings | changes, ["train.steps=12", "eval=null", "train.epochs=2"], local=True)
    ).metrics()
    assert lines[0]["rollout/turns"] == 2 and lines[-1]["distill/kl"] < lines[0]["distill/kl"] * 0.7


def test_what_cannot_be_distilled_is_refused(recipe, model_folder, tmp_path):
    tiny.save_model("llama", tmp_path / "other")
    tiny.make_tokenizer(tiny.CHARACTERS[::-1]).save_pretrained(tmp_path / "other")
    assert "teacher: " in (message := refusal(recipe, "algorithm=distill", f"teacher={tmp_path}/other"))
    assert "has another tokenizer" in message
    assert "'rewards' is missing" in refusal(
        recipe, "algorithm={name: distill, distill: null}", "rewards=[]", "eval=null"
    )
    assert "'teacher' is missing" in refusal(recipe, "algorithm=distill")
    assert "nothing learns from the teacher" in refusal(recipe, f"teacher={model_folder()}")
    assert "at least 2" in refusal(
        recipe, "algorithm=distill", f"teacher={model_folder()}", "rollout.samples_per_prompt=1"
    )
