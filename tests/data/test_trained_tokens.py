"""Which of a row's tokens are trained, which are context, and which column is its answer."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlhf.data.columns import Table
from rlhf.data.layouts import read_tasks
from rlhf.planning.plan import make_plan
from rlhf.recipe.data import ReadSettings
from rlhf.recipe.loading import load_recipe
from tests import tiny
from tests.helpers import episodes_of, train, write_lines
from tests.training.test_offline import load, says

TOKENIZER = tiny.make_tokenizer()


def trained(examples):
    """For each episode, its context and its actions as text."""
    return [
        tuple(TOKENIZER.decode(each.sequences[-1].token_ids[mask]) for mask in (~actions, actions))
        for row in examples.rows
        for each in row.episodes
        for actions in [each.sequences[-1].action_mask]
    ]


def tasks_of(tmp_path, *rows, **settings):
    table = Table.read(write_lines(tmp_path / "rows.jsonl", *rows), ReadSettings(**settings))
    return read_tasks(table)[0], table.notes


@pytest.mark.parametrize(
    "row", [lambda reply: {"messages": says("q", reply)}, lambda reply: {"prompt": "q", "response": reply}]
)
def test_a_reply_that_is_labelled_false_is_left_out_and_counted(tmp_path, row):
    examples = load(tmp_path, row("new"), row("bad") | {"label": False}, row("good") | {"label": True})
    assert [actions for _, actions in trained(examples)] == ["new<end>", "good<end>"]
    assert "1 left out as bad examples by their 'label'" in str(examples)


def test_a_class_beside_a_conversation_is_no_verdict(tmp_path):
    assert len(load(tmp_path, *({"messages": says("q", "a"), "label": n} for n in (0, 1)))) == 2


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}])
def test_a_turn_that_is_marked_carries_no_loss(tmp_path, mark):
    first, second, third, last = says("q", "bad", "again", "good")
    rows = (
        {"messages": [first, second | mark, third, last | {"weight": 1}]},
        {"messages": [first, second | mark]},
    )
    examples = load(tmp_path, *rows)
    assert trained(examples) == [("<s>u:q<end>a:bad<end>u:again<end>a:", "good<end>")]
    assert "1 left out as rows whose turns are all marked" in str(examples)


@pytest.mark.parametrize("completion", [" four.", [{"role": "assistant", "content": " four."}]])
def test_a_completion_continues_the_assistants_last_turn(tmp_path, completion):
    examples = load(tmp_path, {"prompt": says("2+2?", "the sum is"), "completion": completion})
    assert trained(examples) == [("<s>u:2+2?<end>a:the sum is", " four.<end>")]


def test_a_completion_that_repeats_the_turns_answer_is_no_continuation(tmp_path):
    examples = load(tmp_path, {"messages": says("q", "the sum is 4."), "completion": "4"})
    assert trained(examples) == [("<s>u:q<end>a:", "the sum is 4.<end>")]
    rows = (
        {"prompt": says("q", "0.11"), "completion": "1"},
        {"prompt": says("q", "it is"), "completion": " 4"},
    )
    assert [actions for _, actions in trained(load(tmp_path, *rows))] == ["1<end>", " 4<end>"]


def test_the_label_of_a_yes_or_no_question_is_no_verdict(tmp_path):
    assert len(load(tmp_path, {"question": "is the sky green?", "answer": "no", "label": False})) == 1


def test_a_row_without_a_final_answer_keeps_its_solution(tmp_path):
    rows = ({"prompt": "q", "solution": "worked", "final_answer": each} for each in ("4", None))
    assert [task.answer for task in tasks_of(tmp_path, *rows)[0]] == ["4", "worked"]


def test_both_sides_of_a_pair_continue_it_too(tmp_path):
    examples = load(tmp_path, {"prompt": says("q", "it is"), "chosen": " 4", "rejected": " 5"}, sides=2)
    assert trained(examples) == [("<s>u:q<end>a:it is", f" {n}<end>") for n in (4, 5)]


def test_a_sampled_reply_continues_a_prefill(recipe, capsys):
    write_lines(recipe.with_name("train.jsonl"), {"prompt": says("2+2?", "first, add"), "answer": "4"})
    recipe.with_name("reward.py").write_text("def score(prefill): return prefill == 'first, add'")
    train(recipe, "train.steps=1", "eval=null")
    episode = episodes_of(recipe, 1)[0]
    (sequence,) = episode["sequences"]
    assert "".join(sequence["tokens"][: sequence["action_mask"].index(1)]) == "<s>u:2+2?<end>a:first, add"
    assert episode["reward"] == 1 and "which the reply continues" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "settings", "continues"),
    [
        ({"prompt": says("q", "First, add")}, {}, True),
        ({"prompt": says("q", "Let me think."), "answer": "4"}, {}, True),
        ({"prompt": says("q", "It is 4."), "answer": "4"}, {}, False),
        ({"prompt": says("q", "It is 4 apples."), "answer": "4"}, {}, False),
        ({"prompt": says("q", "```python\n")}, {}, True),
        ({"prompt": says("q", "It is 4.")}, {}, False),
        ({"prompt": says("q", "First, add")}, {"last_turn": "answer"}, False),
        ({"messages": says("q", "It is four"), "answer": "4"}, {}, False),
        ({"messages": says("q", "First, add")}, {"last_turn": "continue"}, True),
        ({"messages": [*says("q"), {"role": "assistant", "content": "So", "prefix": True}]}, {}, True),
    ],
)
def test_a_finished_conversation_loses_its_last_turn_with_a_note(tmp_path, row, settings, continues):
    (task,), (note,) = tasks_of(tmp_path, row, **settings)
    assert len(task.messages) == 1 + continues
    assert ("the reply continues" if continues else "left out of the prompt") in note


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"solution": "worked", "reward_model": {"ground_truth": "4"}}, {}),
        ({"solution": "worked", "final_answer": "4"}, {}),
        ({"solution": "worked", "expected_answer": "4"}, {}),
        ({"a": {"b": {"c": "4"}}}, {"answer_key": "a.b.c"}),
        ({"a": {"b": [{"c": "4"}]}}, {"answer_key": "a.b.0.c"}),
    ],
)
def test_the_answers_column(tmp_path, row, settings):
    assert tasks_of(tmp_path, {"prompt": "q"} | row, **settings)[0][0].answer == "4"


def test_parts_with_a_value(tmp_path):
    parts = [{"type": "text", "value": "a"}, {"type": "input_text", "text": "b"}]
    assert tasks_of(tmp_path, {"prompt": says(parts)})[0][0].prompt == says("ab")


@pytest.mark.parametrize("row", [{"messages": says("q", "yes")}, {"query": "q", "response": "yes"}])
def test_the_pairs_of_ms_swift(tmp_path, row):
    examples = load(tmp_path, row | {"rejected_response": "no"}, sides=2)
    assert trained(examples) == [("<s>u:q<end>a:", f"{reply}<end>") for reply in ("yes", "no")]


@pytest.mark.parametrize("name", ["grpo", "sft"])
def test_templated_text_in_a_users_message_is_pointed_out(recipe, name):
    write_lines(recipe.with_name("train.jsonl"), {"messages": says("<s>u:q<end>a:", "a")})
    assert "line 1 holds special tokens" in str(make_plan(load_recipe(recipe, [f"algorithm={name}"])).data)


def test_a_template_that_only_the_processor_has_is_used_and_saved(recipe, tmp_path, model_folder):
    model = shutil.copytree(model_folder(), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    train(recipe, f"model={model}", "train.steps=1", "eval=null")
    assert "".join(episodes_of(recipe, 1)[0]["sequences"][0]["tokens"]).startswith("<s>u:what is")
    assert (tmp_path / "run/final/chat_template.jinja").read_text() == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("is_untrained", "setting", "warns"),
    [
        (True, "seed=0", True),
        (True, "model.lora.target_modules=[q_proj, lm_head]", False),
        (True, "model.lora=null", False),
        (False, "seed=0", False),
    ],
)
def test_an_end_of_turn_that_cannot_be_learnt(
    recipe, tmp_path, model_folder, capsys, is_untrained, setting, warns
):
    file = shutil.copytree(model_folder(), tmp_path / "base") / "model.safetensors"
    weights = load_file(file)
    if is_untrained:
        weights["lm_head.weight"][[tiny.END_OF_TURN, 3, 4]] = 0.01 + 1e-5 * torch.randn(3, 32)
    save_file(weights, file, {"format": "pt"})
    train(
        recipe,
        "algorithm=sft",
        f"model={file.parent}",
        setting,
        "train.steps=1",
        "rollout.samples_per_prompt=1",
    )
    output = capsys.readouterr().out
    assert ("<end> has the same output row as 2 other" in output and "lm_head" in output) == warns
