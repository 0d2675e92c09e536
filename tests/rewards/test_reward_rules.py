import json
import re
from dataclasses import replace

import pytest

from rlhf.data.chat import Renderer
from rlhf.errors import InputError
from rlhf.recipe.data import TemplateSettings
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.functions import load_function
from tests import tiny
from tests.scoring import TASK, load, rewards_of, score

SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/count"}},
    "required": ["n"],
    "$defs": {"count": {"type": "number"}},
}


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        *[(" 007\n", "007", 1), ("7", "007", 0), ("7", 7, 1), ("Yes", "yes", 0), ("b", ["a", "b"], 1)],
        *[("7", 7.0, 1), ("7", 7.5, 0), ("1250", "25*50\n#### 1,250", 1), ("50", "25*50\n#### 1,250", 0)],
    ],
)
def test_exact_match(response, answer, expected):
    assert load_function(RewardSettings(name="exact_match"))(response, answer) == expected


@pytest.mark.parametrize(
    ("settings", "passing", "failing"),
    [
        ({"regex": r"\d+$"}, ["so 42"], ["42 so", ""]),
        ({"length": {"min": 2, "max": 3, "unit": "words"}}, ["a b", " a\nb  c "], ["abc", "a b c d"]),
        ({"length": {"min": 2, "unit": "characters"}}, ["ab", "a" * 999], ["a"]),
        (
            {"json_schema": SCHEMA},
            ['{"n": 1}', '```json\n{"n": 1.5}\n```\n'],
            ['{"n": "1"}', "{}", '{"n": NaN}', 'So {"n": 1}', '{"n": 1', ""],
        ),
    ],
)
def test_rules_give_1_or_0(settings, passing, failing):
    rule = load_function(RewardSettings(**settings))
    assert [rule(each) for each in passing + failing] == [1] * len(passing) + [0] * len(failing)


def test_each_rule_is_a_component(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"type": "integer", "maximum": 50}))
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}so{% endif %}"
    rewards = [
        load(name="exact_match"),
        load(regex=r"^so\d\d<end>$", raw=True, weight=0.5),
        load(json_schema=str(tmp_path / "schema.json")),
        load(length={"max": 3}),
    ]
    right, wrong = score(rewards, ["42", "420"], renderer=Renderer(tokenizer, TemplateSettings()))
    assert right.components == {"exact_match": 1, "regex": 1, "json_schema": 1, "length": 1}
    assert (right.reward, wrong.reward) == (3.5, 0)


@pytest.mark.parametrize(("weight", "worst"), [(1, 0), (-1, -1)])
def test_a_reply_that_hangs_a_regex_gets_the_worse_value(weight, worst):
    assert rewards_of(load(regex="^(a+)+$", timeout_seconds=0.1, weight=weight), ["a" * 60 + "!"]) == [worst]


def test_a_reply_that_overwhelms_the_json_reader_is_wrong():
    replies = ["[" * 3000, "[" * 900 + "]" * 900, "9" * 5000, "1e999", "3"]
    schema = {"type": ["array", "number"], "multipleOf": 1.5, "items": {"$ref": "#"}}
    assert rewards_of(load(json_schema=schema), replies) == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{regex: '('}", "does not compile"),
        ("{regex: a, length: {max: 1}}", "give one of"),
        ("{length: {}}", "give 'min', 'max' or both"),
        ("{length: {min: 2, max: 1}}", "Swap them"),
        ("{json_schema: {type: text}}", "mistake in its schema at $.type"),
        ("{json_schema: {$ref: '#/$defs/none'}}", "not in its schema"),
        ("{json_schema: none.json}", "cannot read its schema"),
        ("{name: math, options: {a: 1}}", "'options' has no effect"),
        ("{url: 'localhost:5000'}", "http://HOST:PORT/PATH"),
        ("{url: 'http://127.0.0.1:1/a,http://127.0.0.1:2/a'}", "give one address"),
        ("{url: 'http://me:secret@127.0.0.1'}", "Use 'api_key_env'"),
        ("{url: 'http://127.0.0.1/v1?v=2&api-key=secret'}", "Use 'api_key_env'"),
        ("{url: 'http://127.0.0.1', api_key_env: sk-secret}", "and not the key"),
        ("{url: 'http://127.0.0.1', scale: [1, 5]}", "'scale' has no effect"),
        ("{judge: a, prompt: '{response}'}", "needs the 'url'"),
        ("{judge: a, prompt: '{response}', url: 'http://127.0.0.1', scale: [5, 1]}", "[LOWEST, HIGHEST]"),
    ],
)
def test_entries_that_cannot_work_are_refused(recipe, entry, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        load_function(load_recipe(recipe, [f"rewards=[{entry}]"]).rewards[0])
    assert "secret" not in str(caught.value)


def test_unit_tests_from_a_csv_file():
    one = load(name="unit_tests", sandbox={"run_without_sandbox": True})
    row = {"test_list": str(["assert x == math.isqrt(4)"]), "Test Imports": str(["import math"])}
    assert rewards_of(one, ["x = 2", "x = 3"], task=replace(TASK, row=row)) == [1, 0]
    (error,) = rewards_of(one, ["x = 3"], task=replace(TASK, row={"tests": "x == 2  # assert this"}))
    assert "asserts nothing" in error


@pytest.mark.parametrize("name", ["math", "exact_match"])
def test_an_object_is_no_answer_for_a_rule(name):
    with pytest.raises(InputError, match=re.escape("data.answer_key=COLUMN.FIELD")):
        rewards_of(load(name=name), ["a"], task=replace(TASK, answer={"target": ["a"]}))
