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
from rlhf.planning.plan import make_plan
from rlhf.recipe.data import DataSettings
from rlhf.recipe.loading import load_recipe
from tests import tiny
from tests.helpers import train, write_lines

USER = {"role": "user", "content": "q"}


def load(path, limit=500, **values):
    settings = DataSettings(train=str(path), **values)
    tasks, columns = read_tasks(Table.read(path, settings))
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
        (b'{"prompt": "\xc3\xa9"}\n{"prompt": "\xe9"}', "line 2 holds bytes"),
        (b'{"prompt": "a"}\n{"promt": "b"}', "line 2: 'prompt' should be text"),
        (b'{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' appears twice"),
        (b'["a"]', "line 1 should be one object"),
        (b'{"prompt": [{"from": "nobody"}]}', "needs a 'role'"),
        (b'{"words": "a"}', "data.prompt_key"),
        (b'{"prompt": "a", "audios": ["x.wav"]}', "'audios'"),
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


def test_a_row_may_set_the_templates_variables(tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", {"prompt": "q", "chat_template_kwargs": {"preamble": "own "}})
    assert rendered(path, template_kwargs={"preamble": "hi "}) == "<s>own u:q<end>a:"


def test_a_prompt_that_is_already_templated_is_pointed_out(tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", {"prompt": "<s>u:q<end>a:"})
    assert "line 1 holds special tokens" in str(load(path))
    assert "special tokens" not in str(load(path, chat_template=False))


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Writes a set that counts as large: only its first and its longest row are tokenised at once."""
    monkeypatch.setattr("rlhf.data.sampled_rows.SAMPLE", 1)
    monkeypatch.setattr("rlhf.data.lengths._BATCH", 1)
    return lambda *texts: write_lines(tmp_path / "rows.jsonl", *({"prompt": text} for text in texts))


def test_a_large_set_is_tokenised_as_it_is_used(large):
    prompts = load(large("a", "bb", [USER, USER], "d" * 30))
    assert [callable(each._tokens) for each in prompts.prompts] == [False, True, True, True]
    texts = [tiny.make_tokenizer().decode(each.token_ids) for each in prompts.prompts]
    assert (texts[1:3], prompts.longest) == (["<s>u:bb<end>a:", "<s>u:q<end>u:q<end>a:"], 36)


def test_long_rows_of_a_large_set_are_found_before_they_are_used(large, tmp_path):
    path = large("a", "b" * 24, "c" * 25, "é" * 24, "d" * 26)
    with pytest.raises(InputError, match=r"line 3 is too long: 31 tokens, where 30 fit \(2 of 5"):
        load(path, limit=30)
    assert [each.task.prompt[0] for each in load(path, limit=30, overlong="drop").prompts] == list("abé")
    (twice := tmp_path / "twice.jinja").write_text("{{ messages[0].content * 2 }}")
    assert (
        load(large("a", "b" * 16, "c" * 17), limit=30, overlong="drop", chat_template=str(twice)).dropped == 2
    )


def test_a_large_sets_fingerprint_covers_the_rows_that_were_not_tokenised(large, tmp_path):
    (template := tmp_path / "t.jinja").write_text(tiny.TEMPLATE + "{{ '?' if messages[0].content == 'b' }}")
    first = load(path := large("a", "b", "ccc"))
    assert first.fingerprint() == load(path).fingerprint()
    others = [load(path, chat_template=str(template)), load(path), load(large("a", "x", "ccc"))]
    others[1].renderer.tokenizer.add_tokens(["cc"])
    assert len({each.fingerprint() for each in (first, *others)}) == 4


def plan_of(recipe, rows, *overrides):
    write_lines(recipe.with_name("train.jsonl"), *rows)
    return make_plan(load_recipe(recipe, overrides))


def test_repeats_conflicts_and_overlap_are_in_the_plan(recipe):
    rows = [("a", "1"), ("what is 8 + 2?", "10"), ("a ", "1"), ([USER | {"content": "a"}], "2")]
    plan = plan_of(recipe, ({"prompt": prompt, "answer": answer} for prompt, answer in rows))
    assert [line.removeprefix("note").strip() for line in plan.describe() if line.startswith("note")] == [
        "train: 2 rows repeat a prompt and are kept, first train.jsonl line 3 (see train.jsonl line 1)",
        "train: 1 of them give another answer, first train.jsonl line 4 (see train.jsonl line 1)",
        "eval test: 1 of 3 prompts are also trained on, first test.jsonl line 2 (see train.jsonl line 2)",
    ]


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_a_held_out_share_is_whole_tasks_and_stays_the_same(recipe, algorithm):
    def sides(numbers, *overrides):
        rows = ({"prompt": str(n % 60), "answer": str(n)} for n in numbers)
        held_out = "eval.sets.test={path: null, held_out: 0.25}"
        plan = plan_of(recipe, rows, held_out, f"algorithm={algorithm}", *overrides)
        return [[task.prompt for task in each.tasks] for each in (plan.training, plan.sampled_sets["test"])]

    trained, held = sides(range(120))
    assert len(trained + held) == 120 and 16 <= len(held) <= 44 and not set(trained) & set(held)
    assert set(sides(range(39, -1, -1), "seed=5")[1]) == {each for each in held if int(each) < 40}
    with pytest.raises(InputError, match="takes no row"):
        sides(range(5), "eval.sets.test.held_out=0.0001")


def test_each_part_of_a_mix_has_its_own_columns_and_held_out_share(recipe):
    sums, words = recipe.with_name("train.jsonl"), recipe.with_name("words.csv")
    words.write_text("word\n" + "\n".join("abcdefghij"))
    settings = [
        f"data={{train: null, mix: {{sums: {sums}, words: {{path: {words}, prompt_key: word}}}}}}",
        "eval.sets.test={path: null, held_out: 0.5, limit: 1}",
        "train.steps=1",
    ]
    held = make_plan(load_recipe(recipe, settings)).sampled_sets["test"].tasks
    assert [task.source for task in held] == ["sums", "words"]
    assert "eval/test/reward" in train(recipe, *settings)[-1]


def test_play_cuts_an_observation_wherever_it_stands(recipe, monkeypatch, capsys):
    recipe.with_name("agent.py").write_text(
        "async def play(task, policy):\n"
        "    for text in ('a' * 30, 'b' * 30):\n"
        "        await policy.chat([{'role': 'user', 'content': text}])\n"
    )
    monkeypatch.setattr("builtins.input", lambda _: "1")
    agent = f"agent={{function: '{recipe.with_name('agent.py')}:play', max_observation_chars: 10}}"
    assert main(["play", str(recipe), agent]) == 0
    assert f"user: {'a' * 30}\nuser: bbbbb\n[... 20 characters cut ...]\nbbbbb\n" in capsys.readouterr().out


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_an_evaluation_set_may_name_its_source(recipe, algorithm):
    plan = make_plan(load_recipe(recipe, [f"algorithm={algorithm}", "eval.sets.test.source=sums"]))
    assert {task.source for task in plan.sampled_sets["test"].tasks} == {"sums"}
