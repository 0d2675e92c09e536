"""`rlhf.train`, `evaluate` and `read_run` with objects in place of files."""

import asyncio
import copy
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import nbclient
import nbformat
import numpy as np
import pandas
import pytest
from PIL import Image

import rlhf
from rlhf.agents.agent import Agent
from rlhf.cli import main
from rlhf.data.columns import Table
from rlhf.data.layouts import read_tasks
from rlhf.planning.plan import make_plan
from rlhf.recipe.data import ReadSettings
from rlhf.recipe.loading import load_recipe
from tests.helpers import assert_same_run, read_lines, write_lines

ROWS = [{"prompt": f"what is {n} + {n % 3}?", "answer": str(n + n % 3), "level": n} for n in range(7)]
SHORT = ["train.steps=2", "eval=null"]


def digits(response):
    return sum(map(str.isdigit, response)) / max(len(response), 1)


def scaled(factor, seen=None):
    def score(response):
        if seen is not None:
            seen.append(response)
        return factor * digits(response)

    return score


def train(settings, *overrides, **changes):
    return rlhf.train(settings | changes, overrides, local=True)


def tasks_of(settings, data):
    return [
        (each.prompt, each.answer, each.id)
        for each in make_plan(load_recipe(settings | {"data": data})).training.tasks
    ]


def test_rows_and_a_closure_train_as_their_files_do_and_the_same_call_resumes(settings, recipe, tmp_path):
    expected, seen = rlhf.train(recipe, ["output_dir=files"], local=True).parent, []
    given = settings | {"data": ROWS, "rewards": [scaled(1, seen)], "output_dir": tmp_path / "given"}
    before = copy.deepcopy(ROWS)
    stopped = rlhf.train(given, local=True, callbacks=[lambda line: np.float32(line["step"]) >= 3])
    assert [*rlhf.read_run(stopped).checkpoints] == [2, 3] and (
        stopped / "adapter_model.safetensors"
    ).exists()
    lines = []
    assert rlhf.train(given, local=True, callbacks=[lines.append, len]) == tmp_path / "given/final"
    assert_same_run(tmp_path / "given", expected)
    assert lines == rlhf.read_run(stopped).metrics()[-1:] and before == ROWS
    assert len(seen) == 4 * 12 + 3 * 6
    assert rlhf.read_run(stopped).recipe["rewards"][0]["function"] == "python:score"
    endings = {
        each.suffix for each in (tmp_path / "given").rglob("*") if each.is_file() and each.name[0] != "."
    }
    assert endings <= {".json", ".jsonl", ".yaml", ".safetensors", ".md", ".jinja", ".lock"}


def test_a_callback_that_fails_loses_no_step(settings):
    with pytest.raises(ZeroDivisionError):
        rlhf.train(settings, local=True, callbacks=[lambda line: line["reward/mean"] / 0])
    assert [*rlhf.read_run("run").checkpoints] == [1]


def test_every_form_of_rows_gives_the_same_tasks(settings, tmp_path):
    expected, dataset = tasks_of(settings, "train.jsonl"), datasets.Dataset.from_list(ROWS)
    lines = Path("train.jsonl").read_text().splitlines(keepends=True)
    for name, part in (("a", lines[:3]), ("b", lines[3:])):
        Path(name).mkdir()
        Path(name, "part.jsonl").write_text("".join(part))
    transformed = dataset.remove_columns("answer").with_transform(
        lambda batch: batch | {"answer": [str(n + n % 3) for n in batch["level"]]}
    )
    for data in (
        ROWS,
        [row | {"level": np.int64(row["level"]), "unused": None} for row in ROWS],
        dataset,
        dataset.with_format("torch"),
        datasets.Dataset.from_list(ROWS[::-1]).select(range(6, -1, -1)),
        transformed,
        datasets.DatasetDict(train=dataset, test=dataset.select([0])),
        pandas.DataFrame(ROWS),
        {"train": dataset},
        ["a/part.jsonl", tmp_path / "b/part.jsonl"],
    ):
        assert tasks_of(settings, data) == expected
    assert tasks_of(settings, {"train": ["a/part.jsonl", "b/part.jsonl"], "limit": 4}) == expected[:4]


def test_an_image_in_a_row_has_the_same_id_in_every_process(settings, model_folder):
    settings["model"], settings["eval"] = str(model_folder("qwen3_vl")), {}
    first, second = (
        tasks_of(settings, [{"prompt": "what?", "image": Image.new("RGB", (32, 32), "red")}]) for _ in "ab"
    )
    assert first == second and first[0][0][0]["images"][0].startswith("data:")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": [ROWS[0], "text"]}, "row 2 should be a dictionary"),
        ({"data": [ROWS[0] | {"other": object()}]}, "row 1 holds an object of type object"),
        ({"data": []}, "has no rows"),
        ({"data": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}, "data.take"),
        ({"model": threading.Lock()}, "model: an object of type lock cannot be stored"),
        ({"rewards": [{"function": digits, "options": {"f": len}}]}, "rewards.0.options.f: an object"),
        (
            {"rewards": [{"function": scaled(threading.Lock()), "workers": 2}]},
            "'score' has to run in another",
        ),
        ({"rewards": [{"factory": scaled}]}, "Making the reward with scaled failed: TypeError"),
        ({"rewards": [{"function": "nowhere.here:score"}]}, "does not import: ModuleNotFoundError"),
        ({"rewards": [{"function": "python:score"}]}, "Make the same call from Python"),
        ({"rewards": [{"function": "trl.rewards:get_repetition_penalty_reward"}]}, "Name it under 'factory'"),
        ({"agent": digits}, "should be: async def"),
        ({"train": {"steps": 3, "data_epochs": 1}}, "data_epochs gives 4 steps, and train.steps is 3"),
    ],
)
def test_mistakes_are_named(settings, changes, message):
    with pytest.raises(rlhf.InputError, match=message):
        train(settings, "rollout.prompts_per_step=2", **changes)


def test_a_typed_recipe_keeps_its_objects_and_later_changes(settings):
    first, second = (rlhf.Recipe(**settings | {"data": ROWS, "rewards": [scaled(n)]}) for n in (1, 2))
    first.train.steps, first.guards.patience, first.algorithm.kl_coef = 1, 7, 0.5
    run = rlhf.read_run(rlhf.train(first, local=True))
    assert (
        run.recipe["guards"]["patience"] == 7 != second.guards.patience
        and run.recipe["algorithm"]["kl_coef"] == 0.5
    )
    assert all(each["reward"] == digits(each["messages"][-1]["content"]) for each in run.episodes(1))


def test_a_typed_recipe_takes_the_preset_of_the_algorithm_that_it_ends_up_with(settings):
    recipe = rlhf.Recipe(**settings | {"rewards": [scaled(1)]})
    assert (
        load_recipe(recipe, ["algorithm=rloo"]).algorithm
        == load_recipe(settings, ["algorithm=rloo"]).algorithm
    )
    recipe.algorithm.name, recipe.rewards[0].function = "dapo", (other := scaled(2))
    assert load_recipe(recipe).algorithm == load_recipe(settings, ["algorithm=dapo"]).algorithm
    assert load_recipe(recipe).rewards[0].function.value is other


def test_files_of_one_name_keep_their_own_folders_and_a_system_column_its_place(settings):
    row = {"prompt": [{"role": "developer", "content": "d"}, {"role": "user", "content": "u"}], "system": "s"}
    files = [Path(name, "data/train.jsonl") for name in "ab"]
    for file in files:
        file.parent.mkdir(parents=True)
        write_lines(file, row)
    table = Table.read([str(each) for each in files], ReadSettings(system_prompt="other"))
    assert [table.folder(origin) for origin, _ in table.rows] == [each.parent for each in files]
    assert [each["content"] for each in read_tasks(table)[0][0].messages] == ["s", "d", "u"]


class Digits:
    def __init__(self, factor=1):
        self.factor = factor

    def __call__(self, completions, **_):
        return [self.factor * digits(each) for each in completions]


def test_rewards_of_every_kind_agree_in_this_process_and_in_others(settings):
    rewards = [
        digits,
        lambda response: digits(response),
        lambda response: digits(response),
        Digits,
        {"function": Digits(), "id": "object", "workers": 1},
        {"function": scaled(1), "workers": 1},
        {"factory": Digits, "options": {"factor": 1}, "id": "made"},
        {"function": f"{__name__}:digits", "id": "imported"},
    ]
    run = rlhf.read_run(train(settings, *SHORT, rewards=rewards))
    for episode in run.episodes():
        assert len(episode["components"]) == 8 and len({*episode["components"].values()}) == 1
    line = run.metrics()[-1]
    assert 0 < line["time/reward/lambda_2"] < line["time/reward"] < line["time/rollout"]
    values = [each["reward"] for each in run.episodes(2)]
    assert [line[f"reward/{key}"] for key in ("std", "min", "max")] == pytest.approx(
        [np.std(values), min(values), max(values)]
    )


def test_it_works_inside_a_running_loop_and_on_another_thread(settings, tmp_path):
    async def in_a_cell():
        final = train(settings, *SHORT, "output_dir=loop", rewards=[scaled(1)])
        await asyncio.sleep(0)
        return final, asyncio.current_task()

    final, task = asyncio.run(in_a_cell())
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(train, settings, *SHORT, "output_dir=thread", rewards=[scaled(1)]).result()
    assert task is not None
    assert_same_run(final.parent, other.parent)


class Guessing:
    def reset(self):
        return "guess"

    def step(self, action):
        return "again", digits(action), False


class Twice:
    def __init__(self, words="hello"):
        self.words = words

    async def __call__(self, task, policy):
        return digits((await policy.chat([{"role": "user", "content": self.words}])).content)


@pytest.mark.parametrize(
    ("agent", "opening"),
    [(Guessing, "guess"), (Twice("hey"), "hey"), ({"function": Twice, "options": {"words": "hi"}}, "hi")],
)
def test_classes_are_agents_and_get_the_system_prompt(settings, agent, opening):
    final = train(
        settings, *SHORT, "data.system_prompt=be brief", "agent.max_turns=2", agent=agent, rewards=[]
    )
    episode = next(rlhf.read_run(final).episodes(1))
    assert [each["content"] for each in episode["messages"][:2]] == ["be brief", opening]
    assert "be brief" in "".join(episode["sequences"][0]["tokens"]) and episode["reward"] is not None


def test_functions_closures_and_classes_are_tools(settings):
    def adder(step):
        def add(a: int) -> int:
            """Adds."""
            return a + step

        return add

    class Notes:
        def write(self, text: str) -> str:
            self.text = text
            return "ok"

        def read(self) -> str:
            return self.text

    class Search:
        """Looks it up."""

        def __call__(self, query: str) -> str:
            return query.upper()

    recipe = load_recipe(settings | {"agent": {"tools": [adder(2), Notes(), Search]}})
    tools = {each.name: each for each in Agent(recipe.agents[0])._play.tools}
    calls = {"add": {"a": 1}, "write": {"text": "x"}, "read": {}, "Search": {"query": "q"}}
    assert [asyncio.run(tools[name].call(given, None, 5))[0] for name, given in calls.items()] == [
        "3",
        "ok",
        "x",
        "Q",
    ]
    assert tools["Search"].schema["function"]["description"] == "Looks it up."


def test_evaluate_and_the_saved_replies_agree_with_the_run(settings, capsys):
    given = settings | {
        "rewards": [scaled(1)],
        "eval": {"before_training": False, "sets": {"test": ROWS[:3]}},
    }
    run = rlhf.read_run(final := train(given))
    saved, curve = list(run.episodes(evaluation="test")), run.curve("eval/test/reward")
    assert [(each["step"], each["answer"]) for each in saved] == [(4, row["answer"]) for row in ROWS[:3]]
    assert curve == {4: pytest.approx(np.mean([each["reward"] for each in saved]))}
    assert rlhf.evaluate(given, model=final, local=True, output="again")["test"]["reward"] == pytest.approx(
        curve[4]
    )
    assert [each["messages"] for each in read_lines(Path("again/test.jsonl"))] == [
        each["messages"] for each in saved
    ]
    assert (
        main(["eval", "run", "--local"]) == 2 and "Make the same call from Python" in capsys.readouterr().err
    )
    with pytest.raises(rlhf.InputError, match="Did you mean 'reward/mean'"):
        run.curve("reward/meen")


def test_a_trl_script_needs_no_wrapper(settings):
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    rewards = [
        {"function": "trl.rewards:think_format_reward"},
        {
            "factory": "trl.rewards:get_soft_overlong_punishment",
            "options": {"max_completion_len": 8, "soft_punish_cache": 4},
        },
    ]
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    changes = {"rewards": rewards, "data": {"train": rows, "system_prompt": "think"}}
    run = rlhf.read_run(
        train(settings, "eval=null", "train.data_epochs=2", "train.warmup_ratio=0.3", **changes)
    )
    assert list(run.curve("train/learning_rate").values()) == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.01])
    for episode in run.episodes():
        ids = [1] * sum(episode["sequences"][0]["action_mask"])
        assert episode["messages"][0] == {"role": "system", "content": "think"}
        assert episode["components"] == {
            "think_format_reward": think_format_reward([episode["messages"][-1:]])[0],
            "soft_overlong_punishment": get_soft_overlong_punishment(8, 4)(completion_ids=[ids])[0],
        }
    longer = rlhf.read_run(
        train(settings, "eval=null", "train.data_epochs=2.5", "train.warmup_ratio=0.3", **changes)
    )
    assert longer.metrics()[-1]["step"] == longer.recipe["train"]["steps"] == 6
    assert load_recipe("run/recipe.yaml", ["rollout.prompts_per_step=1"]).for_rows(7).train.steps == 18


def test_the_notebook_trains_on_ray_plots_and_forks(tmp_path, model_folder, monkeypatch, new_interpreters):
    notebook = nbformat.read(Path(__file__).parents[1] / "recipes/notebook.ipynb", as_version=4)
    (parameters,) = (each for each in notebook.cells if "parameters" in each.metadata.get("tags", ()))
    parameters.source = f"model, steps, local = {str(model_folder())!r}, 4, False"
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "MPLCONFIGDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # noqa: PTH120
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in each.get("data", {}) for each in outputs)
    assert "changed    train.learning_rate" in "".join(each.get("text", "") for each in outputs)
    assert [*rlhf.read_run(tmp_path / "runs/notebook-fork").curve("reward/mean")] == [3, 4]
