"""Several roles on one backbone stay apart, and behave as models of their own would."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rlhf.algorithms.critics import critic_objective
from rlhf.algorithms.objective import Minibatch
from rlhf.cli import main
from rlhf.learning.learner import Learner
from rlhf.models.role import HEAD, RoleSpec
from rlhf.planning.plan import make_plan
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.models import CriticSettings
from rlhf.recipe.train import TrainSettings
from tests import tiny
from tests.helpers import (
    assert_same_run,
    branching_episodes,
    episode_of,
    episodes_of,
    logprobs_of,
    make_learner,
    model_settings,
    perturb,
    policy_batch,
    refusal,
    relative_error,
    reply_of,
    stock_logprobs,
    stock_model,
    stock_twin,
    train,
    without_times,
)

either_way = pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])


def critic_spec(folder, **train):
    return RoleSpec("critic", model_settings(folder), ("values",), TrainSettings(**train))


def critic_batch():
    episodes, random = branching_episodes(), np.random.default_rng(2)
    for episode in episodes:
        episode.values, episode.returns = random.normal(size=(2, episode.action_count))
    return Minibatch(
        [critic_objective(episodes, AlgorithmSettings(name="grpo"), CriticSettings(value_clip=None))]
    )


def snapshot(learner, role):
    return {key: tensor.clone() for key, tensor in learner.optimizers[role].state()}


def unchanged(learner, role, before):
    return all(torch.equal(tensor, before[key]) for key, tensor in snapshot(learner, role).items())


@either_way
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen2_moe", "qwen3_5"])
def test_shared_and_separate_roles_give_the_same_gradients(model_folder, architecture, checkpointing):
    folder, settings = model_folder(architecture), {"microbatch_tokens": 60}
    shared = make_learner(
        folder, others=[critic_spec(folder)], activation_checkpointing=checkpointing, **settings
    )
    separate = {
        "policy": make_learner(folder),
        "critic": Learner([critic_spec(folder)], TrainSettings(), 1.0, 0),
    }
    for learner in (shared, separate["critic"]):
        perturb(learner, seed=5, role="critic")
    batches = {"policy": policy_batch(branching_episodes()), "critic": critic_batch()}
    for role in ("policy", "critic", "policy", "critic"):
        for learner in (shared, separate[role]):
            learner.accumulate_gradient(role, batches[role])
    for role, learner in separate.items():
        assert (
            relative_error(shared.optimizers[role].gradients(), learner.optimizers[role].gradients()) < 1e-4
        )


@either_way
def test_a_step_of_one_role_leaves_the_others_bit_identical(model_folder, offline, checkpointing):
    folder, episodes = model_folder(), branching_episodes()
    reference = RoleSpec("reference", model_settings(offline("sft")), ("logprobs",))
    others = [critic_spec(folder, weight_decay=0.1), reference]
    learner = make_learner(folder, others=others, activation_checkpointing=checkpointing, weight_decay=0.1)
    batches = {"policy": policy_batch(episodes), "critic": critic_batch()}
    anchor = np.concatenate(logprobs_of(learner, episodes, "reference"))
    for _ in range(3):  # momentum builds up
        for role, batch in batches.items():
            learner.update(role, batch, 0.01)
    for role, other in (("critic", "policy"), ("policy", "critic")):
        before = {name: snapshot(learner, name) for name in batches}
        assert all(tensor.any() for key, tensor in before[other].items() if key.endswith("/exp_avg"))
        learner.update(role, batches[role], 0.01)
        assert unchanged(learner, other, before[other]) and not unchanged(learner, role, before[role])
    assert np.array_equal(np.concatenate(logprobs_of(learner, episodes, "reference")), anchor)


def test_a_value_is_read_before_its_action(model_folder, offline):
    folder = offline("value_model", "model.lora=null")
    learner = Learner(
        [RoleSpec("critic", model_settings(folder, lora=False), ("values",))], TrainSettings(), 1.0, 0
    )
    first, second = learner.forward_only(
        "critic", [episode_of([5, 6], reply_of([7, n, 9])) for n in (8, 20)], "values"
    )
    assert np.array_equal(first[:2], second[:2]) and first[2] != second[2]
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = [stock(torch.tensor([[5, 6, 7, 8][:length]])).logits.item() for length in (2, 3, 4)]
    np.testing.assert_allclose(first, expected, atol=1e-4)


@pytest.mark.parametrize("lora", [True, False])
def test_the_entropy_bonus_has_the_stock_gradient(model_folder, tmp_path, lora):
    learner, episode = (
        make_learner(model_folder(), lora, temperature=0.7),
        episode_of([5, 6], reply_of([7, 8, 9])),
    )
    episode.advantages = np.zeros(3)
    stock = stock_twin(learner, model_folder(), tmp_path)
    logits = stock(input_ids=torch.tensor([[5, 6, 7, 8]])).logits[0, 1:] / 0.7
    (-0.3 * torch.distributions.Categorical(logits=logits).entropy().sum()).backward()
    learner.accumulate_gradient("policy", policy_batch([episode], entropy_coef=0.3))
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
        for name, weight in stock.named_parameters()
        if weight.requires_grad
    }
    assert relative_error(learner.optimizers["policy"].gradients(), expected) < 1e-4


@pytest.fixture
def hydra(offline):
    """PPO from an SFT adapter, with a reward model and a critic that were trained from it."""
    sft = offline("sft")
    reward = offline("reward_model", f"model={sft}")
    return [
        f"model={sft}",
        "algorithm=ppo",
        f"rewards=[{{model: {reward}}}]",
        f"critic={reward}",
        "train.steps=3",
    ]


def test_placement_changes_no_result(recipe, tmp_path, hydra, capsys):
    apart = ["critic.placement=separate", "reference.placement=separate", "rewards.0.placement=separate"]
    capsys.readouterr()
    train(recipe, *hydra)
    assert "policy, reference, critic, reward run on one backbone" in capsys.readouterr().out
    train(recipe, *hydra, *apart, f"output_dir={tmp_path}/apart")
    assert capsys.readouterr().out.count("in a worker of its own") == 3
    assert_same_run(tmp_path / "apart", tmp_path / "run")


def test_one_copy_mode_loads_the_model_once_and_learns_the_same(recipe, tmp_path, hydra, monkeypatch):
    train(recipe, *hydra, f"output_dir={tmp_path}/two")
    loads, load = [], transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k)
    )
    train(recipe, *hydra, "rollout.one_copy=true", "train.activation_checkpointing=true")
    assert len(loads) == 1
    for ours, theirs in zip(without_times(tmp_path / "run"), without_times(tmp_path / "two"), strict=True):
        assert ours == pytest.approx(theirs, abs=2e-3, rel=2e-3)
    assert episodes_of(recipe, 3)[0]["sequences"][0]["versions"][-1] == 2


@pytest.mark.parametrize("lora", ["{rank: 16}", "null"])
def test_a_continued_adapter_is_its_own_reference(recipe, model_folder, offline, lora):
    settings = [f"model={offline('sft')}", f"model.lora={lora}", "algorithm=rloo", "algorithm.kl_coef=0.1"]
    assert train(recipe, *settings, "train.steps=2")[1]["policy/kl"] == pytest.approx(0, abs=1e-8)
    last = train(recipe, *settings, "train.steps=3")[-1]  # the anchor has to survive the resume
    start, differences = stock_model(offline("sft"), model_folder()), []
    for episode in episodes_of(recipe, 3):
        (sequence,) = episode["sequences"]
        ids, cut = sequence["token_ids"], sequence["action_mask"].index(1)
        reference = stock_logprobs(start, episode_of(ids[:cut], reply_of(ids[cut:])))
        differences.append(sum(sequence["logprobs"]) - reference.sum().item())
    assert last["policy/episode_kl"] == pytest.approx(np.mean(differences), abs=1e-3)
    assert abs(last["policy/episode_kl"]) > 0.01


def test_the_critic_starts_as_a_copy_and_warms_up_alone(recipe, tmp_path, hydra, offline):
    critic = "critic={warmup_steps: 2, learning_rate: 1e-4, max_grad_norm: 0.1}"
    lines = train(recipe, *hydra, critic, "train.warmup_steps=2")
    assert [line["train/learning_rate"] for line in lines[1:]] == [0, 0, 0.005]
    reward = load_file(offline("reward_model", f"model={offline('sft')}") / "adapter_model.safetensors")
    start = load_file(offline("sft") / "adapter_model.safetensors")
    warm, later = (tmp_path / f"run/checkpoints/step-00000{step}" for step in (2, 3))
    moved = load_file(warm / "critic.safetensors")[f"critic/{HEAD}"] - reward[f"base_model.model.{HEAD}"]
    assert 0 < moved.abs().max() < 3e-4
    for checkpoint, expected in ((warm, True), (later, False)):
        policy = load_file(checkpoint / "policy.safetensors")
        same = [torch.equal(policy[key.replace("base_model.model.", "policy/")], start[key]) for key in start]
        assert all(same) == expected


def test_hydra_sft_leaves_one_model_that_is_policy_reference_and_reward(recipe, offline):
    folder = offline("hydra_sft", "model.lora=null")
    settings = [f"model={folder}", "algorithm=ppo", f"rewards=[{{model: {folder}}}]", "train.steps=1"]
    assignment = make_plan(load_recipe(recipe, settings)).assignment
    assert len(assignment.shared) == 4
    assert train(recipe, *settings)[1]["critic/value"] > 0  # the critic begins with the reward's head


@pytest.mark.parametrize("tuning", ["model.lora=null", "model.lora.rank=4"])
def test_one_pass_gives_reference_and_reward_after_hydra_sft(recipe, offline, tmp_path, monkeypatch, tuning):
    folder, reads, read = offline("hydra_sft", tuning), [], Learner.read_together
    monkeypatch.setattr(Learner, "read_together", lambda *a, **k: reads.append(a[1]) or read(*a, **k))
    settings = [f"model={folder}", "algorithm=ppo", f"rewards=[{{model: {folder}}}]", "train.steps=3"]
    together = train(recipe, *settings)
    assert "reference" not in reads
    apart = train(recipe, *settings, "reference.placement=separate", f"output_dir={tmp_path / 'apart'}")
    assert reads.count("reference") == 3
    assert apart[-1]["policy/kl"] > 1e-3
    for key in ("policy/kl", "reward/mean", "policy/grad_norm"):
        assert together[-1][key] == pytest.approx(apart[-1][key], rel=1e-2)


def test_a_reference_with_other_weights_than_the_reward_is_read_apart(recipe, offline):
    folder = offline("hydra_sft", "model.lora.rank=4")
    settings = ["algorithm=ppo", f"rewards=[{{model: {folder}}}]"]
    for others in ([], [f"model={folder}", "algorithm.reference_decay=0.9"]):
        assert make_plan(load_recipe(recipe, [*settings, *others])).assignment.reward_on_reference is None


def test_roles_that_cannot_work_are_refused(recipe, tmp_path, model_folder, offline):
    other_base = offline("reward_model", f"model={model_folder('qwen3')}", "train.steps=1")
    foreign = tiny.save_model("llama", tmp_path / "foreign")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(foreign)
    cases = {
        "an adapter for another base": ["algorithm=ppo", f"critic={other_base}", "critic.placement=backbone"],
        "it is an adapter for another base": [f"rewards=[{{model: {other_base}, placement: backbone}}]"],
        "was made for another base": ["algorithm=ppo", f"critic={other_base}", "critic.placement=joint"],
        "no frozen backbone": ["model.lora=null", "reference.placement=backbone"],
        "another tokenizer": [f"reference={foreign}"],
        "trained to score text": [f"model={other_base}"],
        "no trained value head": ["algorithm=dvpo", f"critic={offline('sft')}"],
        "Name its final/": [f"model={offline('sft').parent}"],
    }
    for message, overrides in cases.items():
        assert message in refusal(recipe, *overrides)


@pytest.mark.parametrize(
    ("changes", "by_rlhf", "message"),
    [
        ({"initializer_range": 0.1}, True, "trained on another base"),
        ({"num_hidden_layers": 1}, False, "made for another base"),
        ({"hidden_size": 16}, False, "made for another base"),
    ],
)
def test_an_adapter_whose_base_was_replaced_is_refused(recipe, tmp_path, changes, by_rlhf, message):
    base = tiny.save_model("llama", tmp_path / "base")
    stock_twin(make_learner(base), base, tmp_path)
    if not by_rlhf:
        (tmp_path / "twin/rlhf.json").unlink()
    tiny.save_model("llama", base, **changes)
    assert message in refusal(recipe, f"model={tmp_path}/twin")


@pytest.mark.parametrize(("bits", "gap"), [("4bit", 1e-3), ("8bit", 0.1)])
def test_a_quantized_base_learns(recipe, tmp_path, capsys, bits, gap):
    folder = tiny.save_model("llama", tmp_path / "wide", hidden_size=64, intermediate_size=64)
    settings = [f"model={folder}", f"model.quantization={bits}", "train.checkpoint_every=0", "eval.every=0"]
    lines = train(
        recipe, *settings, "train.steps=20", "algorithm.kl_coef=0", f"rollout.one_copy={bits == '8bit'}"
    )
    assert f"on {bits} weights, as a token tree" in capsys.readouterr().out
    assert max(line["policy/logprob_gap"] for line in lines[1:]) < gap
    assert lines[-1]["eval/test/reward"] > lines[0]["eval/test/reward"] + 0.2
    assert stock_model(tmp_path / "run/final", folder).peft_config["default"].r == 4
    export = ["export", str(tmp_path / "run"), "--merge"]
    assert main([*export, str(tmp_path / "merged")]) == 0
    tiny.save_model("llama", folder, hidden_size=64, intermediate_size=64, initializer_range=0.1)
    assert main([*export, str(tmp_path / "wrong")]) == 2
