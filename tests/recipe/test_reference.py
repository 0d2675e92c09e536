"""The JSON Schema, the generated reference and the migration guide agree with the recipe's models."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from jsonschema import Draft7Validator

from rlhf import AlgorithmSettings
from rlhf.algorithms.losses import cispo
from rlhf.errors import InputError
from rlhf.recipe.json_schema import SCHEMA_FILE, json_schema, json_schema_text
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.presets import PRESETS
from rlhf.recipe.reference import recipe_keys, reference_files
from rlhf.recipe.starter import write_starter

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/migrating.md").read_text(encoding="utf-8")
SCHEMA = json_schema()
EDITOR = Draft7Validator(SCHEMA)
BASE = "{model: a/b, data: train.jsonl, rewards: [{name: math}], algorithm: grpo}"


def editor_accepts(text):
    return EDITOR.is_valid(yaml.safe_load(text))  # YAML 1.1, as other tools read it


def load_over_base(folder, text):
    (folder / "base.yaml").write_text(BASE)
    (folder / "recipe.yaml").write_text(f"extends: base.yaml\n{text}")
    return load_recipe(folder / "recipe.yaml")


def test_the_schema_is_valid_and_its_descriptions_are_plain_text():
    Draft7Validator.check_schema(SCHEMA)
    text = json_schema_text()
    assert "An adapter is continued." in text
    assert "](" not in text and "$ref" not in text


def test_every_shipped_recipe_fits_the_schema():
    recipes = list((ROOT / "recipes").rglob("*.yaml"))
    assert recipes
    assert [path for path in recipes if not editor_accepts(path.read_text())] == []


@pytest.mark.parametrize(
    "text",
    [
        BASE.strip("{}").replace(", ", "\n"),
        "algorithm: ppo\nreference: c/d\ncritic: e/f",
        "algorithm: {clip_high: 0.3}",
        "data: {train: null, mix: {a: a.jsonl, b: {path: b.jsonl, weight: 2e0}}}",
        "eval: {sets: {a: a.jsonl}}",
        "agent: {tools: [python]}",
        "agent: [{tools: [python], sources: [a]}, {environment: textarena}]",
        "model: {lora: {target_modules: all-linear}}",
        "model: {lora: null}\neval:\ntrain:\nagent:\nseed:",
        "train: {learning_rate: 1e-6, max_grad_norm: 1e0}",
        "rollout: {vllm: {anything: 1}}\ncluster: {pools: {a: {gpus: 1, resources: {b: 1e-3}}}}",
    ],
)
def test_the_schema_accepts_what_the_loader_accepts(tmp_path, text):
    assert editor_accepts(f"extends: base.yaml\n{text}")
    assert EDITOR.is_valid(load_over_base(tmp_path, text).model_dump(mode="json"))


@pytest.mark.parametrize(
    "text",
    [
        "modle: a/b",
        "model: {lora: {rnak: 4}}",
        "algorithm: gpro",
        "algorithm: {name: gpro}",
        "rewards: [{name: math, wieght: 2}]",
        "rewards: [math]",
        "agent: agent.py:play",
        "agent: {tool: [python]}",
        "eval: {sets: {a: {pth: a.jsonl}}}",
        "eval: {sets: {a/b: a.jsonl}}",
        "train: {learning_rate: fast}",
        "train: {learning_rate: -1.0}",
        "train: {steps: 1e3}",
        "rollout: {top_p: 0.9}",
        "cluster: {learner: null}",
        "cluster: {critic: c/d}",
    ],
)
def test_the_schema_refuses_what_the_loader_refuses(tmp_path, text):
    assert not editor_accepts(text)
    with pytest.raises(InputError):
        load_over_base(tmp_path, text)


def test_algorithm_names_are_offered_in_both_forms():
    section, short, _ = SCHEMA["properties"]["algorithm"]["anyOf"]
    assert short["enum"] == section["properties"]["name"]["enum"] == [*PRESETS]


def test_the_starter_names_the_schema_beside_it(tmp_path):
    text = write_starter(tmp_path).read_text()
    named = re.match(r"# yaml-language-server: \$schema=(.+)", text)[1]
    assert json.loads((tmp_path / named).read_text()) == SCHEMA
    assert editor_accepts(text)


def test_the_starter_replaces_no_schema(tmp_path):
    (tmp_path / SCHEMA_FILE).write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        write_starter(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_every_key_has_a_description():
    assert [key for key, field in recipe_keys() if not field.description] == []


def test_the_generated_files_are_up_to_date():
    files = reference_files(ROOT / "docs")
    stale = [path.name for path, text in files.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run `make reference`."


def test_links_to_the_reference_find_their_section():
    headings = re.findall(r"^## `?(.+?)`?$", (ROOT / "docs/recipes.md").read_text(encoding="utf-8"), re.M)
    pages = "".join(
        path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    )
    anchors = set(re.findall(r"recipes\.md#([\w-]+)", pages))
    assert anchors <= {heading.lower().replace(" ", "-") for heading in headings}


def test_the_guide_names_only_keys_and_values_that_exist():
    ours = re.sub(r"^\|[^|]*\|", "", GUIDE, flags=re.M)  # a table's first column holds the other's names
    named = re.findall(r"`([a-z_]+\.[\w.]+)(?:: ([^`]+))?`", ours)
    assert len(named) > 100
    assert {key for key, _ in named} - dict(recipe_keys()).keys() == set()
    for key, text in (pair for pair in named if pair[1]):
        for name in reversed(key.split(".")):
            text = f"{{{name}: [{text}]}}" if name == "rewards" else f"{{{name}: {text}}}"
        assert editor_accepts(text), text


def test_the_recipes_in_the_guide_load(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", GUIDE, re.S)
    assert len(examples) == 4
    for text in examples:
        (tmp_path / "recipe.yaml").write_text(text)
        load_recipe(tmp_path / "recipe.yaml")
        assert editor_accepts(text)


def test_the_guides_settings_for_verls_cispo_give_its_weights():
    (row,) = (line for line in GUIDE.splitlines() if line.startswith("| `loss_mode=cispo`"))
    stated = {key: yaml.safe_load(value) for key, value in re.findall(r"`algorithm\.(\w+): (\S+)`", row)}
    new = torch.tensor([0.5, 1.0, 2.0]).log().requires_grad_()
    cispo(new, torch.zeros(3), torch.ones(3), None, AlgorithmSettings(name="grpo", **stated))[
        0
    ].sum().backward()
    assert new.grad.tolist() == pytest.approx([-0.8, -1.0, -1.2])
    assert re.search(r"loss_mode=gspo.*aggregation: seq_mean_token_mean", GUIDE)
