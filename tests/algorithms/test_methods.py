"""The published methods in whole runs, and the learner's outputs that they read."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.algorithms.methods.text_mix import text_loss
from rlhf.algorithms.objective import Head, Minibatch, Objective
from rlhf.cli import main
from rlhf.models.role import RoleSpec
from rlhf.planning.plan import make_plan
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.train import TrainSettings
from tests import tiny
from tests.helpers import (
    assert_same_run,
    branching_episodes,
    episodes_of,
    make_learner,
    model_settings,
    policy_batch,
    read_lines,
    refusal,
    relative_error,
    stock_logprobs,
    stock_model,
    stock_twin,
    train,
    write_lines,
)

WITH_LINES = """
def score(response):
    share = lambda text: sum(map(str.isdigit, text)) / max(len(text), 1)
    return {"score": share(response), "lines": [*map(share, filter(str.strip, response.split("\\n")))]}
"""
ONLINE = {
    "ma_rlhf": ["algorithm.kl_coef=0.005", "algorithm.macro_tokens=2", "algorithm.macro_pooling=sum"],
    "hl_gauss": ["critic.bins=21", "critic.value_range=[-0.5, 1.5]"],
    "process_ppo": ["algorithm.process.threshold=0.5"],
    "oreal": [
        "critic.warmup_steps=1",
        "algorithm.correct_above=0.4",
        "rollout={samples_per_prompt: 16, prompts_per_step: 6}",
    ],
    "archer": [
        "critic.warmup_steps=1",
        "algorithm={critic_updates: 4, policy_updates: 1, turns_per_update: 48}",
        "rollout={prompts_per_step: 6, max_new_tokens: 3}",  # on longer ones, it learns only by luck
    ],
    "cure": ["algorithm={overlong_penalty: 0, dynamic_sampling: false, branch: {count: 1}}"],
    "esrl": [],
    "text_mix": ["algorithm.text_mix=TEXTS", "algorithm.text_mix.texts_per_update=2"],
    "gere": ["algorithm.text_mix={path: TEXTS, anchor_texts: 3, anchor_weight: 1}"],
    "recap": [
        "algorithm.text_mix=TEXTS",
        "algorithm.reweight={window: 2, temperature: 1, decline_share: 0.7}",
    ],
}


@pytest.fixture
def method(recipe):
    """Gives a method's overrides."""
    recipe.with_name("reward.py").write_text(WITH_LINES)
    texts = write_lines(recipe.with_name("texts.jsonl"), *({"text": "the cat sat " * n} for n in range(1, 5)))
    return lambda name: [f"algorithm={name}", *(each.replace("TEXTS", str(texts)) for each in ONLINE[name])]


@pytest.fixture
def samples(recipe, tmp_path):
    arguments = ["sample", str(recipe), "-o", str(tmp_path / "samples.jsonl"), "--local"]
    assert main([*arguments, "rollout.samples_per_prompt=8", "algorithm.branch={at: lines, count: 2}"]) == 0
    return tmp_path / "samples.jsonl"


@pytest.mark.parametrize("name", ONLINE)
def test_a_method_learns_and_a_resume_changes_nothing(recipe, tmp_path, method, name):
    settings = [*method(name), "eval.every=0", "train.checkpoint_every=0", "train.steps=20"]
    settings.append("eval.sets.test.samples_per_prompt=16")
    lines = train(recipe, *settings, f"output_dir={tmp_path}/unbroken")
    assert lines[-1]["eval/test/reward"] > lines[0]["eval/test/reward"] + 0.15
    assert max(line["policy/logprob_gap"] for line in lines[1:]) < 1e-4
    four = [*method(name), "eval=null"]
    train(recipe, *four, f"output_dir={tmp_path}/four")
    train(recipe, *four, "train.steps=2")
    train(recipe, *four)
    assert_same_run(tmp_path / "run", tmp_path / "four")


def test_methods_combine(recipe, method):
    parts = "algorithm={advantage: macro_gae, process: {}, reweight: {}, drop_confident: 0.25}"
    settings = [*method("gere"), parts, "critic={loss: hl_gauss, placement: joint}"]
    last = train(recipe, *settings, "rollout.max_staleness=1", "rollout.temperature=0.7", "eval=null")[-1]
    assert {"critic/loss", "anchor/loss", "text/loss", "reweight/score"} <= last.keys()


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_the_learner_reads_what_the_stock_model_computes(model_folder, tmp_path, architecture):
    folder, episodes = model_folder(architecture), branching_episodes()
    spec = RoleSpec(
        "critic", model_settings(folder), ("values",), TrainSettings(), head=Head(3, torch.Tensor.flatten)
    )
    learner = make_learner(folder, others=[spec], temperature=0.5)
    tuned, base = stock_twin(learner, folder, tmp_path), stock_model(folder)
    found = {name: learner.forward_only("policy", episodes, name) for name in ("hidden", "top_probabilities")}
    found |= {name: learner.forward_only("critic", episodes, name) for name in ("head", "head_after")}
    for index in (2, 3):
        (sequence,) = episodes[index].sequences
        ids, places = torch.tensor(sequence.token_ids).long()[None], np.flatnonzero(sequence.action_mask)
        own, plain = (model(input_ids=ids, output_hidden_states=True) for model in (tuned, base))
        heads = plain.hidden_states[-1][0] @ learner.roles["critic"].scalar_head.T
        expected = {
            "hidden": own.hidden_states[-1][0, places - 1],
            "top_probabilities": (own.logits[0, places - 1] / 0.5).softmax(-1).amax(-1),
            "head": heads[places - 1],
            "head_after": heads[places],
        }
        for name, values in expected.items():
            np.testing.assert_allclose(found[name][index], values.detach(), atol=1e-4)


def test_written_text_joins_the_gradient_at_a_temperature_of_one(model_folder, tmp_path):
    learner, (*sampled, text) = (
        make_learner(model_folder(), temperature=0.5, microbatch_tokens=40),
        branching_episodes(),
    )
    mix = Objective("text", frozenset({"logprobs"}), text_loss, {(text,): 0.3}, is_written=True)
    learner.accumulate_gradient(
        "policy", Minibatch([mix, *policy_batch(sampled, correction="none").objectives])
    )
    stock = stock_twin(learner, model_folder(), tmp_path)
    of_policy = sum(-stock_logprobs(stock, each, 0.5) @ torch.tensor(each.advantages) for each in sampled)
    (of_policy - 0.3 * stock_logprobs(stock, text).sum()).backward()
    expected = [each.grad for each in stock.parameters() if each.requires_grad]
    actual = learner.optimizers["policy"].gradients().values()
    assert relative_error(dict(enumerate(actual)), dict(enumerate(expected))) < 1e-4


def test_the_text_mix_keeps_the_text_that_grpo_forgets(recipe, tmp_path, method):
    settings = [*method("text_mix"), "eval=null", "train.steps=12"]
    weak = train(recipe, *settings, "algorithm.text_mix.weight=1e-9", f"output_dir={tmp_path}/weak")
    strong = train(recipe, *settings, "algorithm.text_mix.weight=1")
    assert strong[-1]["text/cross_entropy"] < strong[0]["text/cross_entropy"] < weak[-1]["text/cross_entropy"]
    write_lines(tmp_path / "texts.jsonl", {"text": "another"})
    with pytest.raises(rlhf.InputError, match="data has changed"):
        train(recipe, *settings, "algorithm.text_mix.weight=1", "train.steps=13")


def test_a_branch_continues_its_parent_and_is_scored_whole(recipe):
    recipe.with_name("reward.py").write_text(
        "def score(response, response_tokens): return len(response) + response_tokens / 100"
    )
    settings = "algorithm={name: cure, dynamic_sampling: false, branch: {at: lines, count: 1}}"
    train(
        recipe, settings, "train.steps=1", "eval=null", "rollout={max_new_tokens: 40, samples_per_prompt: 8}"
    )
    episodes, tokenizer = episodes_of(recipe, 1), tiny.make_tokenizer()
    parents = [each for each in episodes if each["sample"] < 8]
    assert len(parents) == 24 < len(episodes)
    for episode in (each for each in episodes if each not in parents):
        (own,) = episode["sequences"]
        group = [each["sequences"][0] for each in parents if each["group"] == episode["group"]]
        start, prompt = own["action_mask"].index(1), group[0]["action_mask"].index(1)
        assert start > prompt and any(each["token_ids"][:start] == own["token_ids"][:start] for each in group)
        text, length = episode["messages"][-1]["content"], len(own["token_ids"]) - prompt
        assert text == tokenizer.decode(own["token_ids"][prompt:], skip_special_tokens=True) and length <= 40
        assert episode["reward"] == len(text) + length / 100 and episode["advantage"] is not None


def test_dropped_replies_are_not_scored_and_are_no_failures(recipe):
    (line,) = train(recipe, "algorithm=esrl", "train.steps=1", "eval=null")
    assert (line["train/episodes"], line["reward/unscored"]) == (8, 0)
    assert sum(each["reward"] is None and not each["components"] for each in episodes_of(recipe, 1)) == 4


def test_process_rewards_without_scores_for_the_lines_stop_the_run(recipe):
    with pytest.raises(rlhf.RunError, match="returned no 'lines'"):
        train(recipe, "algorithm=process_ppo", "eval=null")


def test_archers_targets_start_as_its_heads_and_follow_them(recipe, tmp_path, method):
    train(recipe, *method("archer"), "algorithm.critic_updates=1", "train={steps: 2, checkpoint_every: 1}")
    files = sorted(tmp_path.glob("run/checkpoints/*/critic.safetensors"))
    (online, targets), (later, moved) = (load_file(each)["critic/score.weight"].chunk(2) for each in files)
    assert (online - targets).abs().max() == pytest.approx(
        0.9 * 0.01, rel=1e-3
    )  # Adam's first step is its rate
    torch.testing.assert_close(moved, 0.9 * targets + 0.1 * later)


def test_returns_outside_the_bins_are_called_out(recipe, capsys):
    train(recipe, "algorithm=hl_gauss", "critic.value_range=[5, 6]", "train.steps=1", "eval=null")
    assert "100% of the returns lie outside critic.value_range" in capsys.readouterr().out


def test_a_negative_reward_stops_recap_after_a_save(recipe, tmp_path, method):
    settings = method("recap")
    recipe.with_name("reward.py").write_text("def score(episode): return 3 - episode.group")
    with pytest.raises(rlhf.RunError, match="'score' is not"):
        train(recipe, *settings, "eval=null")
    assert (tmp_path / "run/checkpoints/step-000001/manifest.json").exists()


def test_a_scored_reply_is_never_taken_for_the_answer_nor_dropped_for_its_label(recipe, tmp_path):
    rows = [{"prompt": "a", "completion": "b", "label": 1}, {"prompt": "c", "completion": "d", "label": 0}]
    settings = (
        "algorithm=dqo",
        f"data={write_lines(tmp_path / 'labels.jsonl', *rows)}",
        "data.reward_key=label",
    )
    stars = write_lines(tmp_path / "stars.jsonl", {"prompt": "a", "response": "b", "label": 0})
    plan = make_plan(
        load_recipe(recipe, [*settings, f"eval.sets.stars={{path: {stars}, answer_key: response}}"])
    )
    assert [row.episodes[0].reward for row in plan.training.rows] == [1, 0]
    assert ([*plan.measured_sets], [*plan.sampled_sets]) == (["stars"], ["test"])


def test_averaging_refuses_a_start_that_has_changed(recipe, tmp_path, capsys):
    train(recipe, f"model={tiny.save_model('llama', tmp_path / 'start')}", "model.lora=null", "train.steps=1")
    tiny.save_model("llama", tmp_path / "start", initializer_range=0.1)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "blend"), "--average", "0.2"]) == 2
    assert "have changed since" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["alol", "dqo", "direct_advantage"])
def test_an_offline_method_learns_from_saved_episodes(recipe, tmp_path, samples, name):
    settings = [f"data={samples}", "rollout.prompts_per_step=16", "eval.every=0", "train.checkpoint_every=0"]
    if helper := {"alol": "value_model", "direct_advantage": "success_model"}.get(name):
        train(
            recipe,
            *settings,
            f"algorithm={helper}",
            "rewards=[]",
            "eval=null",
            f"output_dir={tmp_path}/helper",
        )
        settings.append(f"critic={tmp_path}/helper/final")
    settings += [f"algorithm={name}", "eval.sets.test.samples_per_prompt=32", f"eval.sets.seen={samples}"]
    settings += ["algorithm.beta=0.03"] * (name != "alol")  # these rewards differ by about a tenth
    lines = train(recipe, *settings, "train.steps=20", f"output_dir={tmp_path}/whole")
    assert lines[-1]["eval/test/reward"] > lines[0]["eval/test/reward"] + 0.05
    assert any(key.startswith("eval/seen/") and key.endswith("loss") for key in lines[-1])
    assert main(["eval", str(tmp_path / "whole"), "--local"]) == 0
    train(recipe, *settings, "eval=null", "rewards=[]", f"output_dir={tmp_path}/four")
    for steps in (2, 4):
        train(recipe, *settings, "eval=null", "rewards=[]", f"train.steps={steps}")
    assert_same_run(tmp_path / "run", tmp_path / "four")


def test_saved_episodes_keep_their_tokens_and_a_column_gives_scores(recipe, tmp_path, samples):
    plan = make_plan(load_recipe(recipe, ["algorithm=dqo", f"data={samples}"]))
    for row, saved in zip(plan.training.rows, read_lines(samples), strict=True):
        assert row.episodes[0].sequences[0].token_ids.tolist() == saved["sequences"][0]["token_ids"]
        assert row.episodes[0].reward == saved["reward"]
    (tmp_path / "scored.csv").write_text("prompt,response,Stars\na,b,0.5\nc,d,\ne,f,1\n")
    settings = "algorithm=dqo", f"data={tmp_path}/scored.csv"
    examples = make_plan(load_recipe(recipe, [*settings, "data.reward_key=stars"])).training
    assert [row.episodes[0].reward for row in examples.rows] == [0.5, 1] and "1 left out as unscored" in str(
        examples
    )
    assert "data.reward_key" in refusal(recipe, *settings)
    (tmp_path / "scored.csv").write_text("prompt,response,score\na,b,2\nc,d,good\n")
    assert "line 3: 'score' should be a number" in refusal(recipe, *settings)
    (tmp_path / "scored.csv").write_text("prompt,response,score\na,b,2\n")
    assert "from 0 to 1" in refusal(recipe, *settings, "algorithm=success_model", "rewards=[]", "eval=null")


def test_episodes_of_another_tokenizer_are_refused(recipe, tmp_path, samples, model_folder):
    other = shutil.copytree(model_folder(), tmp_path / "other")
    tiny.make_tokenizer(tiny.CHARACTERS[::-1]).save_pretrained(other)
    assert "another tokenizer" in refusal(recipe, "algorithm=dqo", f"data={samples}", f"model={other}")


def test_sampling_overwrites_nothing_and_can_be_greedy(recipe, tmp_path, capsys):
    arguments = ["sample", str(recipe), "-o", str(file := tmp_path / "new/greedy.jsonl"), "--local"]
    assert main([*arguments, "--greedy", "--limit", "5"]) == 0 and len(lines := read_lines(file)) == 5
    assert (
        main(arguments) == 2
        and "Choose another file" in capsys.readouterr().err
        and read_lines(file) == lines
    )
    file.unlink()
    assert main([*arguments, "--greedy", "--limit", "5", "seed=1", "algorithm=cure"]) == 0
    assert [each["messages"] for each in read_lines(file)] == [each["messages"] for each in lines]


def test_a_lol_needs_a_reply_that_beats_the_critic_and_direct_advantage_a_success_model(
    recipe, tmp_path, offline
):
    data = write_lines(tmp_path / "poor.jsonl", {"prompt": "a", "response": "b", "reward": -99})
    settings = f"data={data}", f"critic={offline('value_model')}", "eval=null", "rewards=[]"
    assert "success_model run" in refusal(recipe, *settings, "algorithm=direct_advantage")
    with pytest.raises(rlhf.InputError, match="No reply scores above"):
        train(recipe, *settings, "algorithm=alol")


@pytest.mark.parametrize("lora", ["{rank: 4}", "null"])
def test_averaging(recipe, tmp_path, model_folder, lora, capsys):
    train(recipe, f"model.lora={lora}", "eval=null")

    def exported(name, *flags, source="run"):
        assert main(["export", str(tmp_path / source), str(tmp_path / name), *flags]) == 0
        return stock_model(tmp_path / name).state_dict()

    start, end = stock_model(model_folder()).state_dict(), exported("merged", "--merge")
    uniform = exported("uniform", "--average", "0.25", source="run/checkpoints/step-000004")
    assert relative_error(uniform, {name: 0.25 * start[name] + 0.75 * end[name] for name in start}) < 1e-6
    adaptive = exported("adaptive", "--average", "0.25", "--adaptive")
    names = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(2)]
    shares = [float((adaptive[name] - end[name]).norm() / (start[name] - end[name]).norm()) for name in names]
    assert np.mean(shares) == pytest.approx(0.25, abs=1e-4) and abs(shares[0] - 0.25) > 0.01
    for flags in (["--adaptive"], ["--average", "1.5"]):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / "bad"), *flags]) == 2
    assert main(["export", str(tmp_path / "merged"), str(tmp_path / "bad"), "--average", "0.2"]) == 2
    assert "Name its run's folder" in capsys.readouterr().err and not (tmp_path / "bad").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"algorithm": "gere"}, "'algorithm.text_mix.path' is missing"),
        ({"algorithm": "cure", "agent": {"tools": ["python"]}}, "algorithm.branch=null"),
        ({"algorithm": {"name": "cure", "process": {}}}, "Remove 'process' or 'branch'"),
        ({"algorithm": {"name": "ppo", "macro_tokens": 3}}, "'macro_tokens' has no effect"),
        ({"algorithm": {"name": "grpo", "replay": "turns"}}, "need each other"),
        ({"algorithm": {"name": "grpo", "advantage": "orael"}}, "Did you mean 'oreal'"),
        (
            {"algorithm": "oreal", "critic": {"warmup_steps": 0, "loss": "hl_gauss"}},
            "a critic of its own kind",
        ),
        ({"algorithm": "archer", "critic": {"warmup_steps": 0}, "train": {"epochs": 2}}, "policy_updates"),
        ({"algorithm": "ppo", "critic": {"bins": 11}}, "'bins' has no effect"),
        ({"algorithm": "hl_gauss", "critic": {"value_range": [1, 0]}}, "the lowest return"),
        ({"algorithm": "recap"}, "only one objective"),
        ({"algorithm": {"name": "grpo", "advantage": "archer", "replay": "turns"}}, "no KL term"),
        ({"algorithm": {"name": "cure", "branch": {"at": "lines", "candidates": 3}}}, "no effect at lines"),
        ({"algorithm": "alol"}, "value_model run"),
        ({"algorithm": "dqo", "critic": {"warmup_steps": 1}}, "Remove critic.warmup_steps"),
    ],
)
def test_what_cannot_work_is_refused(recipe, changes, words):
    assert words in refusal(recipe, *(f"{key}={json.dumps(value)}" for key, value in changes.items()))
