"""A large offline set is tokenised as it is used, and trains as if it had all been tokenised at the start."""

import pytest

from rlhf.errors import InputError
from rlhf.planning.plan import make_plan
from rlhf.recipe.loading import load_recipe
from tests.helpers import assert_same_run, train, write_lines


@pytest.fixture
def count_as_large(monkeypatch):
    def from_now_on(sample=2):
        monkeypatch.setattr("rlhf.data.sampled_rows.SAMPLE", sample)
        monkeypatch.setattr("rlhf.data.example_lengths._LARGEST", 1)

    return from_now_on


@pytest.fixture
def offline_recipe(tmp_path, model_folder):
    def write(algorithm, rows):
        settings = {
            "model": {"path": str(model_folder()), "lora": {"rank": 4}},
            "data": {"train": str(write_lines(tmp_path / "rows.jsonl", *rows))},
            "algorithm": algorithm,
            "rollout": {"prompts_per_step": 3},
            "train": {"steps": 4, "learning_rate": 0.01, "schedule": "constant"},
            "tracking": {"wandb": "disabled"},
            "output_dir": "run",
        }
        return write_lines(tmp_path / "recipe.yaml", settings)

    return write


def pairs_of(count):
    return [{"prompt": f"q{n}", "chosen": "1" * (1 + n % 4), "rejected": "no"} for n in range(count)]


def examples_of(recipe, *overrides):
    return make_plan(load_recipe(recipe, overrides)).training


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward_model"])
def test_a_large_set_trains_as_a_small_one_does(offline_recipe, count_as_large, tmp_path, algorithm):
    recipe = offline_recipe(algorithm, pairs_of(10))
    train(recipe, f"output_dir={tmp_path / 'at-once'}")
    count_as_large()
    assert len(examples_of(recipe).encoded) == 3
    train(recipe)
    assert_same_run(tmp_path / "run", tmp_path / "at-once")


def test_ties_and_long_rows_are_found_at_the_start(offline_recipe, count_as_large):
    rows = pairs_of(12)
    rows[3]["rejected"], rows[4]["chosen"], rows[8]["rejected"] = rows[3]["chosen"], "7" * 60, "x" * 70
    recipe, limit = offline_recipe("dpo", rows), "rollout.max_episode_tokens=50"
    expected = examples_of(recipe, limit, "data.overlong=drop")
    count_as_large()
    actual = examples_of(recipe, limit, "data.overlong=drop")
    assert len(actual.encoded) < len(actual) == 9
    assert (actual.tasks, actual.left_out) == (expected.tasks, expected.left_out)
    with pytest.raises(InputError, match=r"line 5 is too long.*2 of 11 rows"):
        examples_of(recipe, limit)


def test_a_form_that_the_template_refuses_is_found_at_the_start(offline_recipe, count_as_large, tmp_path):
    (template := tmp_path / "strict.jinja").write_text(
        "{% for m in messages %}{{ raise_exception('no system') if m.role == 'system' }}"
        "{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    rows = [{"prompt": f"question {n}", "completion": "1" * n} for n in range(1, 11)]
    rows[2]["system"] = "s"
    count_as_large()
    with pytest.raises(InputError, match=r"line 3.*no system"):
        examples_of(offline_recipe("sft", rows), f"data.chat_template={template}")


def test_a_change_to_a_row_that_was_never_tokenised_is_noticed(offline_recipe, count_as_large):
    count_as_large()
    train(offline_recipe("sft", rows := pairs_of(10)), "train.steps=1")
    rows[1]["chosen"] = "22"
    with pytest.raises(InputError, match="The training data has changed"):
        train(offline_recipe("sft", rows))


def test_a_run_whose_fingerprint_covers_every_token_resumes(offline_recipe, count_as_large, tmp_path):
    recipe = offline_recipe("sft", rows := pairs_of(10))
    train(recipe, f"output_dir={tmp_path / 'unbroken'}")
    train(recipe, "train.steps=2")
    count_as_large()
    with pytest.raises(InputError, match="The training data has changed"):
        train(offline_recipe("sft", [*rows[:-1], rows[0]]))
    train(offline_recipe("sft", rows))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
