"""The layouts of verl, TRL, OpenRLHF and well-known data sets, each given only its path."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from rlhf.cli import main
from rlhf.data.columns import Table
from rlhf.data.layouts import read_tasks
from rlhf.data.replies import read_demonstrations
from rlhf.recipe.data import ReadSettings
from tests.helpers import write_lines


def says(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def replies(text):
    return says("", text)[1:]


def turns(**spoken):
    return [{"from": speaker, "value": value} for speaker, value in spoken.items()]


def table_of(tmp_path, *rows, **settings):
    return Table.read(write_lines(tmp_path / "rows.jsonl", *rows), ReadSettings(**settings))


SYSTEM = {"role": "system", "content": "s"}
ASKED = {"messages": says("q")}
ANSWERED = ASKED | {"answer": "a"}
PAIR = ASKED | {"chosen": replies("so x"), "rejected": replies("so y")}
TOOL = {"name": "f", "parameters": {"type": "object"}}
CALL = {"name": "f", "arguments": {"x": 1}}
HH = "\n\nHuman: q\n\nAssistant:"
LAYOUTS = {
    "trl prompt": ({"prompt": "q", "solution": "a"}, ANSWERED),
    "trl chat prompt": ({"prompt": says("q"), "solution": "a"}, ANSWERED),
    "trl completion": ({"prompt": "q", "completion": " a"}, ASKED | {"answer": " a"}),
    "trl chat completion": ({"prompt": says("q"), "completion": replies("a")}, ANSWERED),
    "trl pair": ({"prompt": "q", "chosen": "so x", "rejected": "so y", "margin": 2}, PAIR | {"margin": 2}),
    "trl chat pair": ({"prompt": says("q"), "chosen": replies("so x"), "rejected": replies("so y")}, PAIR),
    "trl implicit pair": (
        {"chosen": "q six", "rejected": "q seven"},
        ASKED | {"chosen": replies(" six"), "rejected": replies(" seven")},
    ),
    "trl implicit chat pair": ({"chosen": says("q", "so x"), "rejected": says("q", "so y")}, PAIR),
    "prompt repeated in a pair": (
        {"prompt": "q", "chosen": says("q", "so x"), "rejected": says("q", "so y")},
        PAIR,
    ),
    "trl text": ({"text": "q"}, ASKED),
    "trl messages": ({"messages": says("q", "a")}, ANSWERED),
    "trl unpaired": (
        {"prompt": "q", "completion": "x", "label": False},
        ASKED | {"completion": "x", "label": False},
    ),
    "trl stepwise": (
        {"prompt": "q", "completions": ["x"], "labels": [True]},
        ASKED | {"completions": ["x"], "labels": [True]},
    ),
    "openrlhf": ({"input": "q", "answer": "a", "datasource": "toy"}, ANSWERED | {"datasource": "toy"}),
    "openrlhf chat": ({"input": says("q"), "label": "a"}, ANSWERED),
    "openrlhf sft": ({"input": "q", "output": "a"}, ANSWERED),
    "sharegpt": (
        {"conversations": turns(human="q", gpt="a"), "System": "s"},
        {"messages": [SYSTEM, *says("q")], "answer": "a"},
    ),
    "sharegpt through trl": (
        {"messages": [{"role": "human", "content": "q"}, {"role": "gpt", "content": "a"}]},
        ANSWERED,
    ),
    "sharegpt pair": (
        {"conversations": turns(human="q"), "chosen": turns(gpt="so x")[0], "rejected": turns(gpt="so y")[0]},
        PAIR,
    ),
    "sharegpt tools": (
        {
            "conversations": turns(human="q", function_call=json.dumps(CALL), observation="2", gpt="a"),
            "tools": json.dumps([TOOL]),
        },
        {
            "messages": [
                *says("q"),
                {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
                {"role": "tool", "content": "2"},
            ],
            "answer": "a",
            "tools": [{"type": "function", "function": TOOL}],
        },
    ),
    "alpaca": ({"input": "r", "instruction": "q", "output": "a"}, {"messages": says("q\nr"), "answer": "a"}),
    "alpaca history": (
        {"instruction": "q", "input": "", "output": "a", "system": "s", "history": [["p", "o"]]},
        {"messages": [SYSTEM, *says("p", "o", "q")], "answer": "a"},
    ),
    "hh": ({"chosen": f"{HH} so x", "rejected": f"{HH} so y"}, PAIR),
    "hh repeated speaker": (
        {"chosen": f"{HH} o\n\nHuman: p{HH} so x", "rejected": f"{HH} o\n\nHuman: p{HH} so y"},
        PAIR | {"messages": says("q", "o", "p\n\nq")},
    ),
    "hh with a prompt": ({"prompt": HH, "chosen": " so x", "rejected": " so y"}, PAIR),
    "gsm8k": ({"question": "q", "answer": "25*50\n#### 1,250"}, ASKED | {"answer": "25*50\n#### 1,250"}),
    "classification": ({"text": "q", "label": 0}, ASKED | {"answer": 0}),
    "text parts": ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "q"}]}]}, ASKED),
    "messages in a cell": ({"prompt": str(says("q")), "images": []}, ASKED | {"images": []}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_need_no_settings(tmp_path, capsys, layout):
    row, expected = LAYOUTS[layout]
    assert main(["data", str(path := write_lines(tmp_path / "rows.jsonl", row))]) == 0
    assert json.loads(capsys.readouterr().out) == expected
    assert read_tasks(Table.read(path))[0][0].messages == expected["messages"]


def test_verl_rows_keep_what_its_rewards_read(tmp_path):
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": says("q"),
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": "048"},
            "extra_info": extra,
        }
        for extra in (
            {"index": 0, "answer": "worked", "tools_kwargs": {"f": {"create_kwargs": {"x": 1}}}},
            None,
        )
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (first, second), columns = read_tasks(Table.read(tmp_path / "rows.parquet"))
    assert (first.prompt, first.answer, first.source, first.row) == (
        says("q"),
        "048",
        "openai/gsm8k",
        rows[0],
    )
    assert "extra_info" not in second.row
    assert str(columns) == "from 'prompt', answer from 'reward_model.ground_truth', source from 'data_source'"


def test_a_pairs_columns_and_the_source_can_be_named(tmp_path):
    row = {"prompt": "q", "Good": "x", "bad": "y", "kind": "k"}
    table = table_of(tmp_path, row, chosen_key="good", rejected_key="BAD", source_key="kind")
    (pair,), _ = read_demonstrations(table)
    assert (pair.replies, pair.task.source) == ([replies("x"), replies("y")], "k")


def test_bad_examples_and_empty_transcripts_are_counted(tmp_path):
    rows = [{"prompt": "q", "completion": text, "label": text == "x"} for text in "yxz"]
    (good,), left_out = read_demonstrations(table_of(tmp_path, *rows))
    assert (good.replies, left_out) == ([replies("x")], {"bad examples by their 'label'": 2})
    table = table_of(tmp_path, *({"chosen": f"{HH} {text}", "rejected": f"{HH} y"} for text in ("x", "")))
    assert read_demonstrations(table)[1] == {"transcripts with an empty turn at the end": 1}
    raw = read_demonstrations(table, chats=False)[0][0]
    assert (raw.task.prompt, raw.replies) == (HH, [replies(" x"), replies(" y")])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": turns(narrator="q")}, "line 1: each message needs a 'role'"),
        ({"conversations": turns(human="q", function_call="{")}, "a function_call should be valid JSON"),
        ({"instruction": "q", "history": ["p"]}, "[user, assistant] pairs"),
        ({"prompt": "q", "Videos": ["a.mp4"]}, "line 1 has the column 'Videos'"),
        ({"prompt": "q", "photo": {"bytes": None, "path": "a.png"}}, "the column 'photo'"),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image"}]}]},
            "0 images, and its messages have 1 places",
        ),
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}, "only text and images"),
        ({"prompt": "q", "tools": "{"}, "'tools' should be valid JSON"),
    ],
)
def test_unusable_rows_are_refused(tmp_path, capsys, row, message):
    assert main(["data", str(write_lines(tmp_path / "rows.jsonl", row))]) == 2
    assert message in capsys.readouterr().err


def test_empty_cells_from_pandas_and_the_context_are_told(tmp_path):
    full = {"instruction": "q", "input": "r", "output": "a", "system": "s", "data_source": "d"}
    table = table_of(tmp_path, full, dict.fromkeys(full, float("nan")) | {"instruction": "q"})
    (_, empty), columns = read_tasks(table)
    assert (empty.prompt, empty.answer, empty.source) == ("q", None, "rows")
    assert str(columns).startswith("from 'instruction' and 'input' after 'system', answer from 'output'")
    assert table.notes == ["rows.jsonl: 1 rows have no answer, first rows.jsonl line 2"]
