"""The preference losses beside TRL's trainers, on the same model and batch."""

import asyncio

import datasets
import numpy as np
import pytest
import torch
import transformers

import rlhf
from rlhf.algorithms.methods.base import MethodContext
from rlhf.algorithms.methods.choice import offline_method
from rlhf.algorithms.objective import Minibatch
from rlhf.models.role import RoleSpec
from rlhf.planning.plan import make_plan
from rlhf.recipe.loading import load_recipe
from tests import tiny
from tests.helpers import make_learner, model_settings, read_lines, relative_error, stock_model, stock_twin

WORDS = [
    ("what is 1 + 1?", "2", "it is five"),
    ("say hi", "hi there", "no"),
    ("count", "1 2 3 4", "3 1"),
    ("a", "bb", "c"),
]
PAIRS = [{"prompt": f"{asked}:", "chosen": good, "rejected": bad} for asked, good, bad in WORDS]
JUDGED = [
    {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
    for row, side in zip(PAIRS * 2, ["chosen"] * 3 + ["rejected"] * 4 + ["chosen"], strict=True)
]
CASES = {
    "dpo": ({"beta": 0.3}, "trl", "DPO", {"beta": 0.3}),
    "ipo": ({"beta": 0.3}, "trl", "DPO", {"beta": 0.3, "loss_type": "ipo"}),
    "kto": ({"kto": {"undesirable_weight": 1.5}}, "trl", "KTO", {"undesirable_weight": 1.5}),
    "simpo": (
        {"label_smoothing": 0.1},
        "trl.experimental.cpo",
        "CPO",
        {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.0, "simpo_gamma": 0.5, "label_smoothing": 0.1},
    ),
    "orpo": ({}, "trl.experimental.orpo", "ORPO", {}),
}


def ours(learner, folder, algorithm, rows):
    recipe = load_recipe(
        {"model": folder, "data": {"train": rows, "chat_template": False}, "algorithm": algorithm}
    )
    episodes = [each for n, row in enumerate(make_plan(recipe).training.rows) for each in row.as_group(n)]

    async def read(role, some, output):
        return learner.forward_only(role, some, output)

    for episode, row in zip(episodes, learner.forward_only("reference", episodes, "logprobs"), strict=True):
        episode.reference_logprobs = row
    method = offline_method(MethodContext(recipe.algorithm, 8, read, None, None))
    update = learner.accumulate_gradient("policy", Minibatch(asyncio.run(method.objectives(episodes))[0]))
    return {name: total / count for name, (total, count) in update.metrics.items()}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("budget", [16, 4096])
def test_loss_and_gradient_are_those_of_trl(tmp_path, monkeypatch, name, budget):
    own, module, prefix, theirs = CASES[name]
    folder = tiny.save_model("llama", tmp_path / "base", attention_dropout=0.0)  # TRL would leave it on
    rows = JUDGED if name == "kto" else PAIRS
    reference = RoleSpec("reference", model_settings(folder), ("logprobs",))
    learner = make_learner(folder, others=[reference], microbatch_tokens=budget)

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    trl = __import__(module, fromlist=["_"])
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    config = getattr(trl, f"{prefix}Config")(
        tmp_path, per_device_train_batch_size=len(rows), **plain, **theirs
    )
    model, tokenizer = (
        stock_twin(learner, folder, tmp_path),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    frozen = {"ref_model": stock_model(folder)} if module == "trl" else {}
    data = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{prefix}Trainer")(
        model, args=config, train_dataset=data, processing_class=tokenizer, **frozen
    )
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    if name == "kto":  # TRL has shuffled the rows, and the estimate of the KL depends on their order
        rows = [{key: row[key] for key in rows[0]} for row in trainer.train_dataset]
        rows = [row | {"completion": row["completion"].removesuffix("</s>")} for row in rows]
    metrics = ours(learner, folder, {"name": name, **own}, rows)
    assert metrics.get("kto/kl", 1) > 0.1

    assert sum(value for key, value in metrics.items() if key.endswith("/loss")) == pytest.approx(
        loss.item(), rel=1e-4
    )
    expected = {
        key.removeprefix("base_model.model.").replace(".default", ""): each.grad
        for key, each in model.named_parameters()
        if ".default." in key
    }
    assert relative_error(learner.optimizers["policy"].gradients(), expected) < 1e-4
    logged = (trainer._metrics if module == "trl" else trainer._stored_metrics)["train"]
    for side in ("chosen", "rejected"):
        assert metrics[f"{name}/{side}_reward"] == pytest.approx(logged[f"rewards/{side}"][0], abs=1e-4)
        assert module != "trl" or metrics[f"{name}/{side}_logprob"] == pytest.approx(
            logged[f"logps/{side}"][0], rel=1e-4
        )


@pytest.mark.parametrize("name", ["ipo", "simpo", "orpo", "kto"])
def test_each_learns_to_prefer_the_chosen_reply(offline, name):
    first, last = (
        line for line in read_lines(offline(name).parent / "metrics.jsonl") if line["step"] in (0, 20)
    )
    leads = [
        e[f"eval/test/{name}/chosen_logprob"] - e[f"eval/test/{name}/rejected_logprob"] for e in (first, last)
    ]
    assert leads[1] > leads[0] + 2


def test_kto_takes_labels_and_refuses_rows_without(settings):
    settings |= {
        "algorithm": "kto",
        "rewards": [],
        "eval": {"sets": {"test": {"held_out": 0.3}}},
        "rollout": {},
    }
    run = rlhf.read_run(rlhf.train(settings | {"data": JUDGED}, local=True))
    labels = {row["prompt"] + row["completion"]: row["label"] for row in JUDGED}
    sides = {"".join(m["content"] for m in e["messages"]): e["side"] == "chosen" for e in run.episodes()}
    assert sides.items() <= labels.items() and {*sides.values()} == {True, False}
    with pytest.raises(rlhf.InputError, match="a 'label' of true or false"):
        rlhf.train(settings | {"output_dir": "other"}, ["eval=null"], local=True)


def test_the_label_of_a_conversation_is_for_its_last_reply(model_folder):
    messages = [
        {"role": role, "content": text} for text, role in zip("abcd", ["user", "assistant"] * 2, strict=True)
    ]
    plan = make_plan(
        load_recipe(
            {"model": model_folder(), "data": [{"messages": messages, "label": False}], "algorithm": "kto"}
        )
    )
    (episode,) = plan.training.rows[0].episodes
    assert (plan.renderer.decode(episode.action_ids), episode.side) == ("d", "rejected")


def test_a_users_own_loss_takes_the_place_of_dpos(settings):
    def own(chosen, rejected, settings):
        return -torch.nn.functional.logsigmoid(
            settings.options["beta"] * (chosen.log_ratios - rejected.log_ratios)
        )

    settings |= {"data": PAIRS, "rewards": [], "eval": {}, "rollout": {"prompts_per_step": 4}}
    algorithms = {"own": {"loss": own, "options": {"beta": 0.2}}, "stock": {"beta": 0.2}}
    curves = [
        rlhf.read_run(
            rlhf.train(settings | {"algorithm": {"name": "dpo", **keys}, "output_dir": name}, local=True)
        ).curve("dpo/loss")
        for name, keys in algorithms.items()
    ]
    assert curves[0] == pytest.approx(curves[1], abs=1e-5) and curves[0][4] < np.log(2)
    for keys, message in (
        ({"loss": lambda *sides: sides[0].logprobs.mean()}, "a loss for each pair"),
        ({"loss": "gspo"}, "no effect"),
    ):
        with pytest.raises(rlhf.InputError, match=message):
            rlhf.train(settings | {"algorithm": {"name": "dpo", **keys}}, local=True)
