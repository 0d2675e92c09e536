"""SFT, DPO, and reward and value models: their data, their losses and what they leave behind."""

import json
import math

import numpy as np
import pytest
import torch

from rlhf.cli import main
from rlhf.data.chat import Renderer
from rlhf.data.columns import Table
from rlhf.data.examples import load_examples
from rlhf.data.limits import Limits
from rlhf.data.transcripts import Transcriber
from rlhf.errors import InputError
from rlhf.planning.plan import make_plan
from rlhf.recipe.data import DataSettings
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.requirements import DataSpec
from tests import tiny
from tests.helpers import (
    assert_same_run,
    read_lines,
    refusal,
    stock_classifier,
    stock_model,
    train,
    write_lines,
)


def says(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def load(tmp_path, *rows, sides=1, limit=500, **values):
    path = write_lines(tmp_path / "rows.jsonl", *rows)
    settings = DataSettings(train=str(path), **values)
    transcriber = Transcriber(
        Renderer(tiny.make_tokenizer(), settings), frozenset({tiny.EOS, tiny.END_OF_TURN})
    )
    limits = Limits(limit, "Raise it", settings.overlong == "drop", tiny.VOCABULARY)
    return load_examples(Table.read(path), settings, DataSpec(sides, True, False), transcriber, limits)


def marked(examples):
    """The first row's sequences, with the tokens that carry a loss in capitals."""
    name = tiny.make_tokenizer().convert_ids_to_tokens
    return [
        "".join(
            name(int(t)).upper() if acts else name(int(t))
            for t, acts in zip(s.token_ids, s.action_mask, strict=True)
        )
        for episode in examples.rows[0].episodes
        for s in episode.sequences
    ]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": says("q", "x", "r", "y")}, {}, ["<s>u:q<end>a:X<END>u:r<end>a:Y<END>"]),
        ({"prompt": says("q", "x", "r"), "completion": "y"}, {}, ["<s>u:q<end>a:x<end>u:r<end>a:Y<END>"]),
        ({"Prompt": "q", "Response": says("", "x")[1:]}, {}, ["<s>u:q<end>a:X<END>"]),
        ({"instruction": "q", "input": "r", "output": "x"}, {}, ["<s>u:q\nr<end>a:X<END>"]),
        ({"question": "q", "best": "x", "answer": "y"}, {"answer_key": "best"}, ["<s>u:q<end>a:X<END>"]),
        ({"prompt": "q", "completion": " x"}, {"chat_template": False}, ["<s>q X</S>"]),
        ({"text": "x</s>y"}, {"chat_template": False}, ["<s>X</S>Y</S>"]),
        ({"prompt": "q", "messages": says("q", "x")}, {}, ["<s>u:q<end>a:X<END>"]),
        ({"text": "xy"}, {"chat_template": False}, ["<s>XY</S>"]),
        ({"prompt": "q", "chosen": "x", "rejected": "y"}, {}, ["<s>u:q<end>a:X<END>"]),
    ],
)
def test_only_the_assistants_turns_carry_a_loss(tmp_path, row, settings, expected):
    assert marked(load(tmp_path, row, **settings)) == expected


def test_a_template_that_rewrites_history_trains_each_turn_on_its_own_context(tmp_path):
    (tmp_path / "forgets.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:"
        "{{ m.content if loop.last else m.content.split('.')[-1] }}<end>\n"
        "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
    examples = load(
        tmp_path, {"messages": says("q", "hm.x", "r", "y")}, chat_template=f"{tmp_path}/forgets.jinja"
    )
    assert marked(examples) == ["u:q<end>\na:HM.X<END>", "u:q<end>\na:x<end>\nu:r<end>\na:Y<END>"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "x", "rejected": "y"},
        {"prompt": says("q"), "chosen": says("q", "x")[1], "rejected": says("q", "y")[1:]},
        {"chosen": says("q", "x"), "rejected": says("q", "y")},
        {"prompt": "q", "chosen": says("q", "x"), "rejected": says("q", "y")},
        {"prompt": says("q"), "chosen": says("q", "x"), "rejected": says("q", "y")},
    ],
)
def test_pair_layouts_give_the_same_pair(tmp_path, capsys, row):
    assert marked(load(tmp_path, row, sides=2)) == ["<s>u:q<end>a:X<END>", "<s>u:q<end>a:Y<END>"]
    assert main(["data", str(tmp_path / "rows.jsonl")]) == 0
    expected = {"messages": says("q"), "chosen": says("q", "x")[1:], "rejected": says("q", "y")[1:]}
    assert json.loads(capsys.readouterr().out) == expected


def test_a_shared_opening_is_the_prompt_up_to_a_whole_word(tmp_path):
    examples = load(
        tmp_path, {"chosen": "it has six", "rejected": "it has seven"}, sides=2, chat_template=False
    )
    assert marked(examples) == ["<s>it has SIX</S>", "<s>it has SEVEN</S>"]


def test_ties_and_long_rows_are_counted(tmp_path):
    rows = [{"prompt": "q", "chosen": "x", "rejected": text, "margin": 2} for text in ("y", "x", "y" * 50)]
    examples = load(tmp_path, *rows, sides=2, limit=40, overlong="drop")
    assert "1 pairs" in str(examples) and "1 left out as ties; 1 left out as too long" in str(examples)
    assert examples.rows[0].episodes[0].margin == 2
    with pytest.raises(InputError, match="line 3 is too long"):
        load(tmp_path, *rows, sides=2, limit=40)


@pytest.mark.parametrize(
    ("row", "sides", "message"),
    [
        ({"prompt": "q"}, 1, "has no replies"),
        ({"prompt": "q", "completion": "x"}, 2, "no preference pairs"),
        ({"chosen": "it is x", "rejected": "it is y"}, 2, "chat_template=false"),
        ({"text": "x"}, 1, "chat_template=false"),
        ({"prompt": "q", "chosen": "x", "rejected": "x"}, 2, "are the same"),
        ({"prompt": "q", "chosen": "x", "rejected": says("q")}, 2, "should end with the assistant"),
        ({"prompt": "q", "chosen": "x", "rejected": "y", "margin": "wide"}, 2, "line 1: 'margin'"),
    ],
)
def test_unusable_data_is_refused(tmp_path, row, sides, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, row, sides=sides)


def before_and_after(final, name):
    lines = read_lines(final.parent / "metrics.jsonl")
    return lines[0][f"eval/test/{name}"], lines[-1][f"eval/test/{name}"]


def test_the_sft_loss_is_the_stock_one(offline, model_folder, pairs):
    stock, tokenizer, losses = stock_model(offline("sft"), model_folder()), tiny.make_tokenizer(), []
    for row in read_lines(pairs.with_name("held-out.jsonl")):
        ids = tokenizer.apply_chat_template(says(row["prompt"], row["chosen"]), return_tensors="pt").input_ids
        each = torch.nn.functional.cross_entropy(
            stock(input_ids=ids).logits[0, :-1], ids[0, 1:], reduction="none"
        )
        losses += each[-len(row["chosen"]) - 1 :].tolist()
    before, after = before_and_after(offline("sft"), "sft/loss")
    assert after == pytest.approx(np.mean(losses), abs=1e-4) and after < before - 1


@pytest.mark.parametrize(
    "overrides", [(), ("model.lora=null",), ("model.lora=null", "data.chat_template=false")]
)
def test_a_reward_model_ranks_held_out_pairs_and_loads_as_a_stock_classifier(offline, pairs, overrides):
    final, tokenizer = offline("reward_model", *overrides), tiny.make_tokenizer()
    stock = stock_classifier(final, **({} if overrides else {"num_labels": 1}))

    def score(prompt, reply):
        text = (
            f"<s>{prompt}{reply}</s>"
            if overrides[1:]
            else tokenizer.apply_chat_template(says(prompt, reply), tokenize=False)
        )
        return stock(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits.item()

    rows = read_lines(pairs.with_name("held-out.jsonl"))
    leads = [score(row["prompt"], row["chosen"]) - score(row["prompt"], row["rejected"]) for row in rows]
    assert before_and_after(final, "ranking/lead") == pytest.approx((0, np.mean(leads)), abs=1e-3)
    assert before_and_after(final, "ranking/accuracy")[1] >= 0.9


def test_hydra_sft_trains_both_heads(offline, model_folder):
    final = offline("hydra_sft", "algorithm.ranking_weight=0.5")
    assert before_and_after(final, "ranking/loss")[0] == pytest.approx(0.5 * math.log(2))
    assert before_and_after(final, "ranking/accuracy")[1] >= 0.8
    assert np.subtract(*before_and_after(final, "sft/loss")) > 1
    assert (
        stock_model(final, model_folder())(input_ids=torch.tensor([[5]])).logits.shape[-1] == tiny.VOCABULARY
    )


def test_dpo_starts_at_ln_2_from_an_adapter_and_improves_sampled_replies(recipe, offline, pairs):
    start = offline("sft", "train.steps=1")
    held_out = f"eval.sets.pairs={pairs.with_name('held-out.jsonl')}"
    lines = train(
        recipe,
        f"model={start}",
        "algorithm=dpo",
        f"data={pairs}",
        held_out,
        "train.steps=30",
        "eval.every=0",
        "rollout.prompts_per_step=8",
        "train.checkpoint_every=0",
    )
    assert lines[0]["eval/pairs/dpo/loss"] == pytest.approx(math.log(2)) == lines[1]["dpo/loss"]
    assert lines[-1]["eval/pairs/dpo/accuracy"] >= 0.9
    assert lines[-1]["eval/pairs/reward"] > lines[0]["eval/pairs/reward"] + 0.1
    assert "eval/test/reward" in lines[-1] and "eval/test/dpo/loss" not in lines[-1]


def test_a_value_model_can_take_its_targets_from_rewards(recipe):
    lines = train(
        recipe,
        "algorithm=value_model",
        "algorithm.lam=1",
        "train.steps=20",
        "train.learning_rate=0.002",
        "train.checkpoint_every=0",
    )
    assert lines[1]["reward/mean"] == 1  # the answers are all digits
    assert lines[0]["eval/test/value/loss"] == pytest.approx(0.5) and lines[-1]["eval/test/value/loss"] < 0.1


@pytest.mark.parametrize("name", ["sft", "reward_model", "hydra_sft", "value_model", "dpo"])
def test_neither_a_resume_nor_the_token_budget_changes_a_stage(recipe, tmp_path, pairs, name):
    settings = [f"algorithm={name}", f"data={pairs}", "rewards=[]", "eval=null"]
    whole = train(recipe, *settings, f"output_dir={tmp_path}/unbroken")
    train(recipe, *settings, "train.steps=2")
    train(recipe, *settings)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    split = train(recipe, *settings, "train.microbatch_tokens=1", f"output_dir={tmp_path}/split")
    (norm,) = (key for key in whole[0] if key.endswith("grad_norm"))
    assert [line[norm] for line in split] == pytest.approx([line[norm] for line in whole], rel=1e-2)


def test_rewards_that_would_score_nothing_are_refused(recipe):
    assert "only score the evaluation sets" in refusal(recipe, "algorithm=sft", "eval=null")


def test_a_tag_that_the_template_opens_is_not_written_twice(tmp_path):
    (tmp_path / "opens.jinja").write_text(
        "{{ messages[0].content }}{{ '<s>' if add_generation_prompt else '.' }}"
    )
    examples = load(tmp_path, {"messages": says("q", "<s>x")}, chat_template=f"{tmp_path}/opens.jinja")
    assert marked(examples) == ["q<s>X</S>"]


def test_the_next_stage_renders_prompts_as_the_last_one_did(recipe, offline):
    for setting, expected in (
        ("chat_template=false", "<s>what is"),
        ("template_kwargs={preamble: hi}", "<s>hiu:"),
    ):
        plan = make_plan(load_recipe(recipe, [f"model={offline('sft', f'data.{setting}', 'train.steps=1')}"]))
        assert tiny.make_tokenizer().decode(plan.data.prompts[0].token_ids).startswith(expected)


def test_a_held_out_conversation_is_sampled_at_its_last_turn(recipe):
    write_lines(recipe.with_name("test.jsonl"), {"messages": says("q", "x", "r", "7")})
    plan = make_plan(load_recipe(recipe, ["algorithm=sft", "rewards=[{name: math}]"]))
    (task,) = plan.sampled_sets["test"].tasks
    assert (task.prompt, task.answer) == (says("q", "x", "r"), "7")
