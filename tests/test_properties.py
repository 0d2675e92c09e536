"""Seeded property tests of the readers, the recipe loader, the token tree and the scheduler."""

import contextlib
import csv
import io
import json
from unittest.mock import patch

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.data.columns import Table
from rlhf.data.preview import preview
from rlhf.errors import InputError
from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native.scheduler import Scheduler
from rlhf.generation.sample import Sample
from rlhf.models.attention.tree import build_tree
from rlhf.recipe.data import ReadSettings
from rlhf.recipe.json_schema import json_schema
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.stored import stored_text
from rlhf.recipe.yaml_text import dump_yaml, parse_yaml
from tests.released.surface import recipe_keys

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
CHARACTERS = st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(" \n\t,;|\"'\\")
CELLS = st.text(CHARACTERS, max_size=12).map(lambda text: f"q{text}.")
TABLES = st.lists(st.fixed_dictionaries({"question": CELLS, "answer": CELLS}), min_size=1, max_size=5)
SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.floats(-2, 2) | st.text(CHARACTERS, max_size=6)
WORDS = st.sampled_from(
    ["user", "assistant", "tool", "gpt", "text", "function_call", "Human: a\n\nAssistant:"]
)
KEYS = st.sampled_from(["role", "content", "from", "value", "type", "text", "tool_calls", "name", "weight"])
VALUES = st.recursive(
    SCALARS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
MESSAGES = st.lists(
    st.fixed_dictionaries({"role": WORDS}, optional={"content": VALUES, "tool_calls": VALUES}), max_size=3
)
COLUMNS = ["prompt", "messages", "answer", "completion", "chosen", "rejected", "rejected_response", "label"]
COLUMNS += ["system", "history", "tools", "margin", "reward_model", "text", "data_source"]
RECIPE_KEYS = sorted({line.split()[1].replace("*", "0") for line in recipe_keys(json_schema(), "")})
BASE = "{model: a/b, data: train.jsonl, rewards: [{name: math}], algorithm: grpo}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def rows_in(path):
    return [row for _, row in Table.read(path).rows]


@seeded
@given(TABLES, st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans())
def test_a_table_is_read_as_it_was_written_in_any_text_format(folder, rows, separator, encoding, quotes_all):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=separator, quoting=int(quotes_all))
    writer.writeheader()
    writer.writerows(rows)
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    for name, content in {
        "a.csv": text.getvalue(),
        "a.jsonl": lines,
        "a.json": json.dumps(rows, indent=1),
    }.items():
        (folder / name).write_bytes(content.encode(encoding))
        assert rows_in(folder / name) == rows


@settings(seeded, max_examples=25)
@given(TABLES)
def test_a_table_is_read_as_it_was_written_in_any_binary_format(folder, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    book = openpyxl.Workbook()
    for cells in [rows[0], *(map(row.get, rows[0]) for row in rows)]:
        book.active.append(list(cells))
    book.save(folder / "a.xlsx")
    assert rows_in(folder / "a.parquet") == rows_in(folder / "a.xlsx") == rows


@seeded
@given(st.sampled_from(["a.csv", "a.jsonl", "a.json", "a.parquet", "a.xlsx", "a.jsonl.gz"]), st.data())
def test_any_bytes_give_rows_or_a_message(folder, name, data):
    openings = [
        b"",
        b"prompt,answer\n",
        b'{"prompt": "',
        b"[{",
        b"\xff\xfe",
        b"\x1f\x8b",
        b"PAR1",
        b"PK\x03\x04",
    ]
    (folder / name).write_bytes(data.draw(st.sampled_from(openings)) + data.draw(st.binary(max_size=40)))
    with contextlib.suppress(InputError):
        assert all(isinstance(row, dict) for row in rows_in(folder / name))


@settings(seeded, max_examples=400)
@given(
    st.lists(st.dictionaries(st.sampled_from(COLUMNS), MESSAGES | VALUES, max_size=4), min_size=1, max_size=2)
)
def test_any_rows_give_tasks_or_a_message(folder, rows):
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with contextlib.suppress(InputError):
        assert 0 < len(list(preview(folder / "a.jsonl", ReadSettings())[0])) <= len(rows)


@seeded
@given(
    st.dictionaries(KEYS, VALUES | st.sampled_from(["1e5", "010", "no", "2024-01-02", "1:30", "0x1f", "~"]))
)
def test_yaml_is_read_as_it_was_written(values):
    assert parse_yaml(dump_yaml(values).encode(), "a") == values


@settings(seeded, max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(RECIPE_KEYS), SCALARS | VALUES), min_size=1, max_size=2))
def test_any_overrides_give_a_message_or_a_recipe_that_is_stored_as_it_is(folder, changes):
    (folder / "base.yaml").write_text(BASE)
    try:
        recipe = load_recipe(folder / "base.yaml", [f"{key}={json.dumps(value)}" for key, value in changes])
    except InputError:
        return
    (folder / "stored.yaml").write_text(stored_text(recipe.saved_form()), encoding="utf-8")
    assert load_recipe(folder / "stored.yaml").model_dump() == recipe.model_dump()


TOKEN_LISTS = st.lists(st.sampled_from([0, 1, 2, 256]), min_size=1, max_size=8)


@seeded
@given(st.lists(TOKEN_LISTS, min_size=1, max_size=8))
def test_a_tree_holds_each_prefix_once_and_a_token_sees_only_its_own(sequences):
    tree = build_tree([np.array(each, np.int32) for each in sequences])
    assert len(tree.end) == len({tuple(each[:n]) for each in sequences for n in range(1, len(each) + 1)})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.token_ids[path].tolist() == sequence
        for depth, place in enumerate(path):
            assert tree.depth[place] == depth
            assert [k for k, end in enumerate(tree.end) if k <= place < end] == path[: depth + 1].tolist()


@patch("rlhf.generation.native.prefix_cache._RUN", 2)
@seeded
@given(
    st.lists(st.tuples(TOKEN_LISTS, st.integers(1, 6), st.integers(0, 5)), min_size=1, max_size=8),
    st.integers(14, 40),
    st.integers(1, 4),
    st.integers(1, 12),
)
def test_the_scheduler_finishes_every_sample_on_its_own_context(requests, capacity, max_running, pass_tokens):
    """Each slot is given the prefix that was computed into it, so a slot that is reused too early shows."""
    scheduler, slots = Scheduler(max_running), {}
    scheduler.pass_tokens = pass_tokens
    scheduler.resize_cache(capacity)
    arrivals = {
        Sample(Request(np.array(ids, np.int32), Sampling(length), 0)): at for ids, length, at in requests
    }
    for number in range(500):
        for sample in (each for each, at in arrivals.items() if at == number):
            scheduler.add(sample)
        spans, ready = scheduler.schedule()
        assert len(ready) <= max_running and sum(len(each.token_ids) for each in spans) <= pass_tokens
        for span in spans:
            for depth, slot, token in zip(span.depth, span.slots, span.token_ids, strict=True):
                slots[slot] = (*(slots[span.path[depth - 1]] if depth else ()), token)
        for sample, slot in ready.items():
            assert slots[slot] == tuple(sample.tokens)
            if sample.extend([sum(sample.tokens) % 3], [0.0], 0, str):
                scheduler.remove(sample)
                del arrivals[sample]
        if not arrivals:
            break
    assert not arrivals and scheduler.cache.available == capacity
