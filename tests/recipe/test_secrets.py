"""A secret may be written in many ways. None leaves the process, and one from a variable is never saved."""

import json
import os
import re
import sys

import pytest

from rlhf.cli import main
from rlhf.cluster.jobs.working_dir import pack
from rlhf.data.chat import Renderer
from rlhf.errors import InputError
from rlhf.masking import HIDDEN, masked, remember
from rlhf.recipe.data import TemplateSettings
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.secrets import places, secrets_in, without_secrets
from rlhf.tracking.episode_lines import episode_line
from rlhf.tracking.token_texts import TokenTexts
from tests import tiny
from tests.helpers import episode_of, read_lines, reply_of, rlhf_command, run_command, train

SECRET = "made-up-7391-kq4v"
LEAKY_REWARD = """
import itertools, os
numbers = itertools.count()
def score(response, openai_key, server, headers):
    if next(numbers) % 3 == 0:
        print("calling with", openai_key)
        raise ValueError(f"refused: {openai_key} {server} {headers} {os.environ['JUDGE_API_KEY']}")
    return len(response)
"""
LEAKY_SCRIPT = "import sys; sys.exit(f'bad arguments: {sys.argv}')"


def files_with(secret, *folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    return {file.name for file in files if secret.encode() in file.read_bytes()}


@pytest.mark.parametrize("by_variable", [True, False], ids=["variables, on Ray", "written out, locally"])
def test_no_secret_leaves_a_run(recipe, tmp_path, monkeypatch, by_variable):
    def secret(number):
        monkeypatch.setenv(f"V{number}", f"{SECRET}{number}")
        return f"${{env:V{number}}}" if by_variable else f"{SECRET}{number}"

    monkeypatch.setenv("JUDGE_API_KEY", f"{SECRET}0")
    recipe.with_name("reward.py").write_text(LEAKY_REWARD)
    recipe.with_name("bot.py").write_text(LEAKY_SCRIPT)
    options = {
        "openai_key": secret(1),
        "server": f"http://me:{secret(2)}@127.0.0.1/v1?a=1&api_key={secret(3)}",
        "headers": {"Authorization": f"Bearer {secret(4)}"},
    }
    settings = json.loads(recipe.read_text()) | {
        "data": {"mix": {"plain": "train.jsonl", "scripted": "test.jsonl"}},
        "eval": None,
        "rewards": [{"function": "reward.py:score", "options": options}],
        "agent": {
            "script": "bot.py",
            "args": ["--api-key", secret(5), f"--token={secret(6)}"],
            "sources": ["scripted"],
        },
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 3, "max_new_tokens": 4},
        "tracking": {"wandb": "offline"},
    }
    recipe.write_text(json.dumps(settings))
    result = run_command(rlhf_command("train", recipe, "train.steps=1", *["--local"] * (not by_variable)))
    run = tmp_path / "run"
    assert result.returncode == 0 and main(["report", str(run), "-o", str(run / "report.html")]) == 0
    assert f"calling with {HIDDEN}" in result.stdout + result.stderr
    errors = "".join(each["error"] or "" for each in read_lines(run / "episodes/step-000001.jsonl"))
    assert "refused" in errors and "bad arguments" in errors and list(run.glob("wandb/*/*.wandb"))
    assert SECRET not in result.stdout + result.stderr
    assert files_with(SECRET, run) == (set() if by_variable else {"recipe.yaml", "state.json"})


@pytest.mark.parametrize(
    "written",
    [
        {"agent": [{"sandbox": {"url": "http://me:X@127.0.0.1"}}]},
        {"agent": [{"args": ["-H", "Authorization: Bearer X"]}]},
        {"agent": [{"args": ["--config", '{"apiKey": "X"}']}]},
        {"agent": [{"options": {"keys": {"db_password": "X"}}}]},
        {"algorithm": {"options": {"judgeKey": "X"}}},
        {"algorithm": {"options": {"api_key_1": "X"}}},
        {"algorithm": {"options": {"keys": ["X"]}}},
        {"algorithm": {"options": {"secrets": {"judge": "X"}}}},
        {"algorithm": {"options": {"headers": [["Authorization", "Token X"]]}}},
        {"algorithm": {"options": {"command": "grade --api-key X"}}},
        {"algorithm": {"options": {"command": "curl -u me:X"}}},
        {"rollout": {"vllm": {"hf_token": "X"}}},
        {"output_dir": "sftp://me:X@127.0.0.1/run"},
    ],
)
def test_each_way_of_writing_one_is_found(written):
    text = json.dumps(written).replace("X", SECRET)
    assert SECRET not in json.dumps(without_secrets(json.loads(text)))
    remember(secrets_in(json.loads(text)))
    assert masked(f"got {SECRET}.") == f"got {HIDDEN}."


def test_ordinary_settings_are_no_secrets():
    options = {"answer_key": "col-1234", "key": "solution", "stop_token": "<|im_end|>", "secret": "elephant"}
    values = {"data": {"source_key": "set-2024"}, "agent": [{"options": options | {"sort_by_key": 12345678}}]}
    values["algorithm"] = {"options": {"gold_key": "answer_1", "target_token": "42", "score_key": "pass@8"}}
    assert without_secrets(values) == values


def test_paths_in_the_environment_are_no_secrets(tmp_path, monkeypatch):
    for name in ("PWD", "OLDPWD", "APPLICATION_CREDENTIALS"):
        monkeypatch.setenv(name, str(tmp_path))
    remember([])
    assert masked(f"{tmp_path}/run") == f"{tmp_path}/run"


def test_a_list_or_digits_from_a_variable_keep_their_form(recipe, monkeypatch):
    monkeypatch.setenv("MANY", json.dumps([SECRET]))
    monkeypatch.setenv("DIGITS", "0123")
    loaded = load_recipe(recipe, ["rewards.0.options={a: '${env:MANY}', b: '${env:DIGITS}'}"])
    assert loaded.rewards[0].options == {"a": [SECRET], "b": "0123"}
    assert SECRET not in json.dumps(loaded.saved_form()) + masked(SECRET)


def test_a_secret_that_is_escaped_or_cut_short_is_masked():
    remember(['a/b+c"0123456789abcdefgh'])
    for form in ("a%2Fb%2Bc%220123456789abcdefgh", r"a/b+c\"0123456789abcdefgh", 'a/b+c"0123456789a'):
        assert masked(f"<{form}>") == f"<{HIDDEN}>"


def test_an_episode_whose_tokens_spell_one_is_saved_without_them():
    remember([SECRET])
    renderer = Renderer(tiny.make_tokenizer(), TemplateSettings())
    episode = episode_of(renderer.encode([f"key: {SECRET}"])[0], reply_of([5]))
    assert json.loads(episode_line(episode, TokenTexts(renderer.tokenizer)))["sequences"] == []


def test_a_key_may_change_between_starts_and_a_refusal_shows_none(recipe, monkeypatch):
    recipe.with_name("reward.py").write_text(
        "def score(response, api_key, scale): return scale * len(response)"
    )
    monkeypatch.setenv("THIRD", f"{SECRET}3")
    for step, key in enumerate([f"{SECRET}1", f"{SECRET}2", "'${env:THIRD}'"], 1):
        assert train(recipe, f"rewards.0.options={{api_key: {key}, scale: 1}}", f"train.steps={step}")
    with pytest.raises(InputError, match=r"options\.scale: 1 -> 2") as caught:
        train(recipe, f"rewards.0.options={{api_key: {SECRET}4, scale: 2}}")
    assert "api_key" not in str(caught.value)
    monkeypatch.delenv("THIRD")
    assert (
        main(["export", str(recipe.parent / "run/checkpoints/step-000003"), str(recipe.with_name("x"))]) == 0
    )


def test_a_variable_may_stand_for_any_value(recipe, monkeypatch):
    expected = load_recipe(recipe, ["algorithm=ppo", "tracking.name='123'", "rewards.0.options={t: 0.5}"])
    values = expected.model_dump(mode="json")
    for number, place in enumerate(each for each in places(values) if each.value is not None):
        monkeypatch.setenv(
            f"V{number}", place.value if isinstance(place.value, str) else json.dumps(place.value)
        )
        place.put(f"${{env:V{number}}}")
    recipe.write_text(json.dumps(values))
    assert load_recipe(recipe).model_dump() == expected.model_dump()


def test_an_unset_variable_is_named_unless_it_has_a_default_or_is_overridden(recipe):
    with pytest.raises(InputError, match=re.escape("model.path names the variable UNSET, which is not set")):
        load_recipe(recipe, ["model=${env:UNSET}"])
    assert load_recipe(recipe, ["model=${env:UNSET}", "model=a/b"]).model.path == "a/b"
    assert load_recipe(recipe, ["seed=${oc.env:UNSET,3}", "tracking.name=${x}"]).seed == 3


def test_a_job_carries_a_variables_name_and_not_its_value(recipe, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("K", SECRET)
    loaded = load_recipe(recipe, ["rewards=[{url: 'http://127.0.0.1/?api_key=${env:K}'}]"])
    assert loaded.rewards[0].url.endswith(SECRET)
    pack(loaded, [], folder := tmp_path_factory.mktemp("job"))
    assert files_with(SECRET, folder) == set() and "${env:K}" in (folder / "recipe.yaml").read_text()


def test_the_traceback_that_ends_a_program_is_masked():
    source = "from rlhf.masking import *\nremember([])\nwith masked_console(): {}[os.environ['MY_API_KEY']]"
    result = run_command([sys.executable, "-c", source], env=os.environ | {"MY_API_KEY": SECRET})
    assert f"KeyError: '{HIDDEN}'" in result.stderr
