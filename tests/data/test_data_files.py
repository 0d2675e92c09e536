"""Formats, and files as people really save them."""

import gzip
import json
import re
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from rlhf.cli import main
from rlhf.cluster.jobs import working_dir as parcel
from rlhf.data.columns import Table
from rlhf.data.layouts import read_tasks
from rlhf.data.readers import json_rows, text_files
from rlhf.data.rows import MAX_ROW_SIZE
from rlhf.errors import InputError
from rlhf.recipe.data import EvalSet, ReadSettings
from rlhf.recipe.loading import load_recipe
from tests.helpers import run_command, write_lines

PAIRS = [("Café, or “tea”?", "007"), ('Half of\n"one"?', "1/2"), ("3 + 4", "7")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CSV = 'question,answer\n"Café, or “tea”?",007\n"Half of\n""one""?",1/2\n3 + 4,7\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def separated_by(separator):
    return re.sub(r",(?! or)", separator, CSV)


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def read(path, settings=None):
    return [(task.prompt, task.answer) for task in read_tasks(Table.read(path, settings))[0]]


@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", LINES), ("a.json", ARRAY)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_any_encoding_and_line_end_packed_or_not(tmp_path, name, text, encoding):
    for end in ("\n", "\r\n", "\r"):
        content = text.replace("\n", end).encode(encoding)
        assert read(save(tmp_path, name, content)) == PAIRS
        assert read(save(tmp_path, f"{name}.gz".upper(), gzip.compress(content))) == PAIRS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", separated_by(";")),
        ("a.csv", separated_by("\t")),
        ("a.tsv", separated_by("\t")),
        ("a.csv", separated_by(", ")),
        ("a.csv", "sep=;\n" + separated_by(";")),
        ("a.csv", "Sums, with answers\nExported,May\n\n" + CSV),
        ("a.csv", "Question\n" + CSV),
        ("a.csv", "Sums;\n;\n" + separated_by(";") + ";\n \n"),
        ("a.csv", CSV.replace("question,answer", " Question ,ANSWER").replace("3 + 4,7", "\n 3 + 4 ,7 ,")),
        ("a.csv", CSV.replace("3 + 4", "\ufeffquestion,answer\n3 + 4")),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", ARRAY),
        ("a.jsonl", "\n" + LINES.replace("\n", "\n \n\ufeff")),
        ("a.jsonl", LINES.replace('"7"', "7")),
        ("a.jsonl", LINES.replace('"answer": "7"', '"Answer": "7"')),
    ],
)
def test_untidy_files_give_the_rows_of_clean_ones(tmp_path, name, text):
    assert read(save(tmp_path, name, text)) == PAIRS


def test_what_was_guessed_or_skipped_is_noted(tmp_path):
    table = Table.read(save(tmp_path, "a.csv", ("Sums\n\n" + CSV + " 1 + 1,2").encode("cp1252")))
    assert table.notes == [
        "a.csv is not UTF-8 and was read as cp1252; data.encoding names another",
        "a.csv: 1 lines above the header skipped",
        "a.csv: 1 cells trimmed of spaces outside quotes",
    ]
    assert [origin for origin, _ in table.rows] == [f"a.csv line {n}" for n in (4, 5, 7, 8)]


def test_spaces_that_were_meant_stay(tmp_path):
    assert read(save(tmp_path, "a.csv", 'prompt,completion\n"A goat: ", kid')) == [("A goat: ", " kid")]


def test_a_header_of_unknown_names_and_a_single_column(tmp_path):
    assert Table.read(save(tmp_path, "a.csv", "Liste\nFrage;Zahl\na;1,5\nb;2\n")).names == ["Frage", "Zahl"]
    assert read(save(tmp_path, "a.csv", "prompt\na, b\nc, d\n")) == [("a, b", None), ("c, d", None)]
    assert read(save(tmp_path, "a.csv", "Text,,\n,text,kind\n0,a,question\n")) == [("a", None)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сколько яблок осталось у девочки, если она отдала половину своему брату?", "cp1251"),  # noqa: RUF001
        ("小明有十个苹果他给了朋友三个以后还有多少个这是一个我们在学校里要做的问题", "gbk"),
    ],
)
def test_other_code_pages_are_detected_or_named(tmp_path, text, encoding):
    assert read(save(tmp_path, "a.csv", f'prompt\n"{text}"'.encode(encoding))) == [(text, None)]
    path = save(tmp_path, "a.csv", f"prompt\n{text[:2]}".encode(encoding))
    assert read(path, ReadSettings(encoding=encoding)) == [(text[:2], None)]


def test_an_array_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK", 7)
    table = Table.read(save(tmp_path, "a.json", ARRAY))
    assert table.rows == [(f"a.json line {n}", row) for n, row in zip((2, 6, 10), ROWS, strict=True)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.csv", CSV + "a, b,c", "a.csv line 6 has 3 cells, and the header 2"),
        ("a.csv", CSV + "a", "a.csv line 6 has 1 cells"),
        ("a.csv", CSV + '"a,1\nb,2', "a.csv line 6 has a stray or unclosed quote"),
        ("a.csv", CSV + ",2", "a.csv line 6: 'question' should be text"),
        ("a.csv", CSV + "Total,14", "a.csv line 6 looks like a row of totals"),
        ("a.csv", "prompt,a,a\nq,1,2", "line 1: the column 'a' appears twice"),
        ("a.csv", CSV.encode() + b"\xe9,1", "a.csv line 6 holds bytes"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.json", ARRAY[:-1], "a.json line 14 is not JSON (the file ends early)"),
        ("a.json", ARRAY.replace('"1/2"', "1/2"), "a.json line 8 is not JSON"),
        ("a.json", ARRAY + "[]", "more follows"),
        ("a.json", '[{"prompt": "a"}, {"prompt": "a", "prompt": "b"}]', "a.json row 2: the key 'prompt'"),
        ("a.jsonl", '{"prompt": "\\ud800"}', "a.jsonl line 1 is not JSON"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "damaged gzip"),
        ("a.parquet", "text", "not a readable parquet"),
        ("a.xls", "text", "Save it as one of .jsonl"),
        ("a.xlsx", "text", "not a readable workbook"),
    ],
)
def test_broken_files_are_named_with_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(save(tmp_path, name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_row_past_the_size_limit(tmp_path, name):
    row, path = {"prompt": "a" * (MAX_ROW_SIZE + 1)}, tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    else:
        path.write_text("prompt\n" + row["prompt"] if name == "a.csv" else json.dumps(row))
    with pytest.raises(InputError, match="is over 16 MiB"):
        read(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_nesting_has_a_limit(tmp_path, name):
    def nested(depth):
        return save(tmp_path, name, '{"prompt": "a", "x": ' + "[" * depth + "null" + "]" * depth + "}")

    assert read(nested(json_rows.MAX_DEPTH - 1)) == [("a", None)]
    for depth in (json_rows.MAX_DEPTH + 1, 10**5):
        with pytest.raises(InputError, match="line 1 is nested over 200 levels"):
            read(nested(depth))


def test_gzip_that_unpacks_too_far(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "ALWAYS_UNPACKED", 1000)
    with pytest.raises(InputError, match="over 300 times its size"):
        read(save(tmp_path, "a.jsonl.gz", gzip.compress(b"\n" * 10**6)))


def test_a_glob_joins_files_in_order_and_travels_with_a_job(tmp_path):
    (folder := tmp_path / "copy [1]" / "parts").mkdir(parents=True)
    write_lines(folder / "train-1.jsonl", *ROWS[1:])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:1]), folder / "train-0.parquet")
    recipe = save(folder.parent, "r.yaml", "{model: a/b, data: parts/train-*, algorithm: sft}")
    assert read(Path(load_recipe(recipe).data.train)) == PAIRS
    assert parcel.pack(load_recipe(recipe), [], tmp_path / "job") == []
    assert read(sent := Path(load_recipe(tmp_path / "job/recipe.yaml").data.train)) == PAIRS
    assert sent == tmp_path / "job/files/train-*"
    with pytest.raises(InputError, match="No file matches"):
        read(folder / "test-*")
    with pytest.raises(InputError, match=re.escape("Did you mean 'train-1.jsonl'?")):
        read(folder / "trian-1.jsonl")
    with pytest.raises(InputError, match="Only hub and saved data sets"):
        read(folder / "train-1.jsonl", ReadSettings(split="train"))


@pytest.mark.parametrize(
    ("path", "is_hub"),
    [
        ("openai/gsm8k", True),
        ("owner/set-v0.1@main", True),
        ("gone/train.jsonl", False),
        ("gone/train.jsnol", False),
        ("gone/*", False),
        ("here/trian", False),
        ("./openai/gsm8k", False),
        ("train", False),
    ],
)
def test_only_a_name_that_cannot_be_a_file_goes_to_the_hub(tmp_path, path, is_hub):
    (tmp_path / "here").mkdir()
    recipe = load_recipe(save(tmp_path, "r.yaml", f"{{model: a/b, data: '{path}', algorithm: sft}}"))
    assert recipe.data.train == (path if is_hub else str(tmp_path / path))


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return library


def test_a_saved_data_set_needs_no_library(tmp_path, datasets, monkeypatch):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[2:])}
    datasets.DatasetDict(splits).save_to_disk(saved := tmp_path / "saved")
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert read(saved) == read(saved / "train") == read(saved / "train/*.arrow") == PAIRS
    assert read(saved, ReadSettings(split="test")) == read(saved, EvalSet(path="saved")) == PAIRS[2:]
    with pytest.raises(InputError, match="Did you mean 'test'"):
        read(saved, ReadSettings(split="tests"))
    with pytest.raises(InputError, match=re.escape("pip install 'rlhf[datasets]'")):
        read(Path("owner/name"))


def test_a_folder_of_tables_keeps_its_text_or_says_that_it_may_not(tmp_path, datasets):
    (folder := tmp_path / "sums").mkdir()
    save(folder, "train.csv", "question,answer\na,007\nb,NA\n")
    save(folder, "test.csv", "question,answer\nc,1.50\n")
    assert read(folder) == [("a", "007"), ("b", "NA")]
    assert read(folder, EvalSet(path="sums")) == [("c", "1.50")]
    save(folder, "README.md", "Sums")
    assert "`datasets` typed the values" in Table.read(folder).notes[-1]


def test_a_repository_with_subsets_and_splits(tmp_path, datasets):
    """A copy of a hub repository takes the same way through `datasets` as its name."""
    (repository := tmp_path / "sums").mkdir()
    mixed = [
        {"prompt": [{"role": "user", "content": "q"}], "answer": "1"},
        {"prompt": [{"role": "user", "content": "r", "name": "n"}], "answer": "2"},
    ]
    files = {"easy": {"train": ROWS[:1], "test": ROWS[1:]}, "hard": {"dev": mixed, "extra": mixed}}
    card = []
    for subset, splits in files.items():
        listed = [
            {"split": split, "path": write_lines(repository / f"{subset}-{split}.jsonl", *rows).name}
            for split, rows in splits.items()
        ]
        card.append({"config_name": subset, "data_files": listed})
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")
    assert read(repository, ReadSettings(subset="easy")) == PAIRS[:1]
    assert read(repository, EvalSet(path="sums", subset="easy")) == PAIRS[1:]
    assert read(repository, ReadSettings(subset="hard", split="dev")) == [tuple(r.values()) for r in mixed]
    with pytest.raises(InputError, match="has the splits dev, extra"):
        read(repository, ReadSettings(subset="hard"))
    with pytest.raises(InputError, match=r"(?s)its 'subset'.*easy"):
        read(repository)


def test_the_data_command_takes_settings_and_keeps_notes_apart(tmp_path, capsys):
    path = save(tmp_path, "a.csv", "Title\nFrage\x1b;Zahl\na;1\na;2\n")
    assert main(["data", str(path), 'prompt_key="frage\\e"', "data.answer_key=zahl"]) == 0
    rows, notes = capsys.readouterr()
    assert [json.loads(line)["answer"] for line in rows.splitlines()] == ["1", "2"]
    assert "2 prompts from 'Frage\\x1b', answer from 'Zahl'" in notes
    assert "1 of them give another answer, first a.csv line 4 (see a.csv line 3)" in notes


def test_the_data_command_imports_nothing_heavy(tmp_path):
    result = run_command(
        [sys.executable, "-X", "importtime", "-m", "rlhf", "data", save(tmp_path, "a.csv", CSV)]
    )
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert result.returncode == 0 and not imported & {"torch", "transformers", "datasets", "pyarrow"}


def test_parquet_gives_back_the_rows_that_were_written(tmp_path):
    rows = [
        {"prompt": "a", "meta": {"n": 1, "tags": [["x"], []]}, "calls": [{"f": 1.5}, None, {"g": "é"}]},
        {"prompt": "b"},
        {"prompt": "c", "meta": {"tags": [None, ["y", None]]}, "calls": []},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [row for _, row in Table.read(tmp_path / "a.parquet").rows] == rows


@pytest.mark.parametrize(
    ("question", "answer", "encoding"),
    [
        ("Kolik je čtyři krát šest?", "dvacet čtyři", "cp1250"),
        ("Türkiye'nin başkenti neresidir?", "Ankara", "cp1254"),
        ("Столица России?", "Москва", "cp1251"),
        ("日本の首都はどこですか", "東京", "cp932"),
    ],
)
def test_short_files_in_other_languages(tmp_path, question, answer, encoding):
    path = save(tmp_path, "a.csv", f"question,answer\n{question},{answer}\n".encode(encoding))
    assert read(path) == [(question, answer)]
    assert "is not UTF-8" in Table.read(path).notes[0]


def test_an_accent_far_into_a_file(tmp_path):
    text = "question,answer\n" + "What is one and one?,2\n" * 20_000 + "Café?,oui\n"
    assert read(save(tmp_path, "a.csv", text.encode("cp1252")))[-1] == ("Café?", "oui")


def test_a_stated_encoding_is_obeyed_even_if_the_bytes_are_valid_utf_8(tmp_path):
    path = save(tmp_path, "a.csv", "question,answer\nwater,水\nmountain,山\n".encode("gbk"))
    assert read(path, ReadSettings(encoding="gbk")) == [("water", "水"), ("mountain", "山")]
    assert "looks like utf-8" in Table.read(path, ReadSettings(encoding="gbk")).notes[0]


def test_a_huge_python_literal_is_refused_unparsed(tmp_path, monkeypatch):
    monkeypatch.setattr("ast.parse", None)
    messages = str([{"role": "user", "content": "a"}] * 50_000)
    with pytest.raises(InputError, match="Write it as JSON"):
        read(save(tmp_path, "a.csv", f'prompt\n"{messages}"'))
    monkeypatch.undo()
    long_text = str([{"role": "user", "content": "a " * 10**6}])
    assert len(read(save(tmp_path, "a.csv", f'prompt\n"{long_text}"'))) == 1
