import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from rlhf.cli import main
from rlhf.data.chat import Renderer
from rlhf.data.columns import Table
from rlhf.data.layouts import read_tasks
from rlhf.data.limits import Limits
from rlhf.data.order import take
from rlhf.data.prompts import encode_prompts
from rlhf.errors import InputError
from rlhf.recipe.data import DataSettings
from tests import tiny
from tests.helpers import write_lines

USER = {"role": "user", "content": "q"}


def load(path, limit=500, **values):
    settings = DataSettings(train=str(path), **values)
    tasks, columns = read_tasks(Table.read(path), settings.prompt_key, settings.answer_key)
    limits = Limits(limit, "Raise it", settings.overlong == "drop", tiny.VOCABULARY)
    return encode_prompts(path, tasks, columns, Renderer(tiny.make_tokenizer(), settings), limits)


def rendered(path, **values):
    return tiny.make_tokenizer().decode(load(path, **values).prompts[0].token_ids)


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"question": "q", "answer": "007"}, "q", "007"),
        ({"Problem": "q", "Solution": 0}, "q", 0),
        ({"prompt": [USER], "reward_model": {"ground_truth": "4"}}, [USER], "4"),
        ({"messages": [USER, {"role": "assistant", "content": "a"}]}, [USER], "a"),
        ({"input": "8, 2", "instruction": "Sort."}, "Sort.\n8, 2", None),
    ],
)
def test_layouts(tmp_path, row, prompt, answer):
    (task,), _ = read_tasks(Table.read(write_lines(tmp_path / "rows.jsonl", row)))
    assert (task.prompt, task.answer, task.source) == (prompt, answer, "rows")


def test_columns_can_be_named(tmp_path):
    path = write_lines(
        tmp_path / "rows.jsonl", {"prompt": "no", "text": "q", "meta": {"gold": 1}, "data_source": "s"}
    )
    task = load(path, prompt_key="text", answer_key="meta.gold").prompts[0].task
    assert (task.prompt, task.answer, task.source) == ("q", 1, "s")
    with pytest.raises(InputError, match="Did you mean 'text'"):
        load(path, prompt_key="txt")


def test_parquet_gives_the_same_prompts_as_json_lines(tmp_path):
    rows = [
        {"prompt": [USER], "tools": [{"name": "a", "limit": 1}], "answer": "1"},
        {"prompt": [USER | {"name": "n"}], "tools": [{"name": "b", "unit": "m"}]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert (
        load(tmp_path / "rows.parquet").fingerprint()
        == load(write_lines(tmp_path / "rows.jsonl", *rows)).fingerprint()
    )
    assert "limit" in rendered(tmp_path / "rows.parquet") and "unit" not in rendered(
        tmp_path / "rows.parquet"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "rows.jsonl").write_bytes(
        '\r\n{"prompt": "é\u2028x"}\r\n \r\n{"prompt": "b"}'.encode(encoding)
    )
    tasks, _ = read_tasks(Table.read(tmp_path / "rows.jsonl"))
    assert [(t.prompt, t.origin) for t in tasks] == [
        ("é\u2028x", "rows.jsonl line 2"),
        ("b", "rows.jsonl line 4"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2 is not JSON"),
        (b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2 holds bytes"),
        (b'{"prompt": "a"}\n{"promt": "b"}', "line 2: 'prompt' should be text"),
        (b'{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' appears twice"),
        (b'["a"]', "line 1 should be one object"),
        (b'{"prompt": [{"from": "human"}]}', "needs a 'role'"),
        (b'{"words": "a"}', "data.prompt_key"),
        (b'{"prompt": "a", "images": ["x.png"]}', "'images'"),
    ],
)
def test_broken_files_are_named_with_their_line(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read_tasks(Table.read(tmp_path / "rows.jsonl"))


def test_rendering_has_one_start_token(tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", {"prompt": "q"})
    (tmp_path / "template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}?")
    assert rendered(path) == "<s>u:q<end>a:"
    assert rendered(path, template_kwargs={"preamble": "hi "}) == "<s>hi u:q<end>a:"
    assert rendered(path, chat_template=False) == "<s>q"
    assert rendered(path, chat_template=str(tmp_path / "template.jinja")) == "<s>q?"
    with pytest.raises(InputError, match="no chat template"):
        load(write_lines(path, {"prompt": [USER]}), chat_template=False)


def test_long_prompts_are_measured_after_the_template(tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", {"prompt": "a"}, {"prompt": "ab"})
    with pytest.raises(InputError, match="line 2 is too long: 8 tokens, where 7 fit"):
        load(path, limit=7)
    prompts = load(path, limit=7, overlong="drop")
    assert (len(prompts.prompts), prompts.dropped) == (1, 1)


def test_each_pass_takes_every_prompt_once_in_a_new_order(tmp_path):
    prompts = load(write_lines(tmp_path / "rows.jsonl", *({"prompt": str(n)} for n in range(7))))
    taken = [
        p.task.prompt
        for position in range(0, 15, 3)
        for p in take(prompts.prompts, position, 3, shuffle_seed=0).values()
    ]
    assert sorted(taken[:7]) == sorted(taken[7:14]) == list("0123456") and taken[:7] != taken[7:14]
    assert [p.task.prompt for p in take(prompts.prompts, 5, 3, shuffle_seed=None).values()] == list("560")


def test_the_data_command(tmp_path, capsys):
    assert (
        main(
            [
                "data",
                str(write_lines(tmp_path / "rows.jsonl", {"Question": "q", "solution": "1/2", "level": 3})),
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out) == {"messages": [USER], "answer": "1/2", "level": 3}
