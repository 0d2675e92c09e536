import re
from pathlib import Path

import pytest

from rlhf.errors import InputError
from rlhf.recipe import schema
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.yaml_text import dump_yaml, parse_yaml

ROOT = Path(__file__).parents[2]
MINIMAL = "model: org/name\ndata: train.jsonl\nrewards: [{name: math}]\nalgorithm: grpo\n"


def load(tmp_path, text="", *overrides):
    (tmp_path / "recipe.yaml").write_text(MINIMAL + text)
    return load_recipe(tmp_path / "recipe.yaml", overrides)


def test_four_keys_are_enough(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = load(tmp_path, "train:\n  # steps: 3\n")
    assert (recipe.model.path, recipe.data.train) == ("org/name", str(tmp_path / "train.jsonl"))
    assert recipe.output_path == tmp_path / "runs" / "recipe"


def test_presets_are_defaults_that_the_recipe_overrides(tmp_path):
    grpo, rloo = load(tmp_path), load(tmp_path, "", "algorithm=rloo")
    assert (grpo.algorithm.kl_coef, grpo.algorithm.estimator, grpo.rollout.samples_per_prompt) == (
        0.001,
        "k3",
        8,
    )
    assert (rloo.algorithm.aggregation, rloo.algorithm.estimator) == ("seq_mean_token_sum", "k1")
    assert load(tmp_path, "", "algorithm.aggregation=token_mean").algorithm.aggregation == "token_mean"
    assert load(tmp_path, "", "model.lora=null").train.learning_rate < grpo.train.learning_rate


def test_numbers_read_as_people_write_them(tmp_path):
    recipe = load(tmp_path, "train: {learning_rate: 1e-6, steps: 010}\n", "algorithm.kl_coef=2E-3", "seed=08")
    assert (recipe.train.learning_rate, recipe.train.steps, recipe.algorithm.kl_coef, recipe.seed) == (
        1e-6,
        10,
        0.002,
        8,
    )
    values = {"text": ["1e5", "09", "2026-01-01", "no"], "number": 1e-6}
    assert parse_yaml(dump_yaml(values), "") == values


def test_paths_start_where_they_are_named(tmp_path, monkeypatch):
    for folder in ("base/local-model", "child", "shell"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "base/base.yaml").write_text(
        MINIMAL.replace("org/name", "local-model") + "train: {steps: 7, epochs: 2}"
    )
    (tmp_path / "child/recipe.yaml").write_text(
        "extends: ../base/base.yaml\ntrain: {steps: 9}\neval: {sets: {a: a.jsonl}}\n"
        "rewards: [{function: r.py:f}]"
    )
    monkeypatch.chdir(tmp_path / "shell")
    recipe = load_recipe(
        "../child/recipe.yaml", ["output_dir=out", "rewards.0.weight=2", "eval.sets.a.limit=3"]
    )
    assert (recipe.train.steps, recipe.train.epochs, recipe.rewards[0].weight) == (9, 2, 2)
    paths = (recipe.model.path, recipe.eval.sets["a"].path, recipe.rewards[0].function, recipe.output_dir)
    assert paths == tuple(
        str(tmp_path / p) for p in ("base/local-model", "child/a.jsonl", "child/r.py:f", "shell/out")
    )


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (
            "train: {learning_rte: 1}",
            "seed=0",
            "train: unknown key 'learning_rte'. Did you mean 'learning_rate'?",
        ),
        ("", "rolout.temperature=1", "unknown key 'rolout'. Did you mean 'rollout'?"),
        ("seed: 1\nseed: 2", "seed=0", "line 6: the key 'seed' appears twice"),
        ("train:\n\tsteps: 1", "seed=0", "spaces, not tabs"),
        ("extends: recipe.yaml", "seed=0", "extending itself"),
        ("extends: gone.yaml", "seed=0", "gone.yaml, which recipe.yaml extends"),
        ("", "train.steps", "key=value"),
        ("", "train.steps=true", "train.steps: should be a valid integer, not True"),
        ("", "train.learning_rate=.nan", "finite"),
        ("", "train=5", "train: should be a section"),
        ("", "rewards.3.weight=1", "rewards is a list of 1"),
        ("", "rewards=[{name: math}, {name: math}]", "own 'id'"),
        ("", "rewards=[{function: reward.py}]", "FILE.py:FUNCTION"),
        ("", "algorithm=grop", "Did you mean 'grpo'?"),
        ("", "algorithm.kl_estimator=k1", "no expected gradient"),
        ("", "rollout.samples_per_prompt=1", "at least 2"),
        ("", "rollout.top_p=0.9", "whole distribution"),
        ("", "rollout.temperature=0", "greater than 0"),
        ("", "rollout.max_staleness=-1", "greater than or equal to 0"),
        ("", "rollout.engine=sglang", "'auto', 'native' or 'vllm'"),
        ("", "rollout.vllm.logprobs_mode=raw_logprobs", "set by rlhf"),
        ("", "rollout={engine: vllm, one_copy: true}", "weights of its own"),
        ("", "cluster.pools.main={}", "is empty"),
        ("", "cluster.pools.main={gpus: 8, nodes: 3}", "divide evenly"),
        ("", "cluster={pools: {main: {gpus: 8}}, learner: {pool: mian}}", "Did you mean 'main'"),
        ("", "cluster.pools={a: {gpus: 1}, b: {gpus: 1}}", "learner.pool"),
        ("", "cluster.learner={zero_stage: 2, offload_parameters: true}", "needs 'zero_stage: 3'"),
        ("", "cluster.learner.offload_optimizer=true", "needs a 'zero_stage'"),
        ("", "cluster.learner={zero_stage: 2, deepspeed: {gradient_clipping: 1}}", "set by rlhf"),
        ("", "cluster.learner={zero_stage: 2, deepspeed: {zero_optimization: {stage: 1}}}", "set by rlhf"),
        ("", "agent=agent.py:run", "agent: should be a section"),
        ("rollout: {ignore_eos: true}", "rollout.stop=[x]", "fixed lengths"),
        ("", "train.minibatch_episodes=65", "more than the 64 episodes"),
        ("", "rewards=[]", "'rewards' is missing"),
        ("", "rewards=[{name: math, label: GOOD}]", "'label' has no effect"),
        ("", "rewards=[{model: a/b, workers: 2}]", "'workers' has no effect"),
        ("", "algorithm.lam=0.5", "'lam' has no effect in grpo"),
        ("", "algorithm={name: dpo, kl_coef: 0.1}", "'kl_coef' has no effect in dpo"),
        ("", "algorithm={name: remax, kl_in: reward}", "greedy baseline"),
        ("", "algorithm=reward_model", "pairs alone"),
        ("", "algorithm={name: rloo, kl_target: 0.1}", "'kl_target' has no effect"),
        ("reference: a/b", "algorithm=dr_grpo", "nothing is compared"),
        ("critic: {warmup_steps: 100}", "algorithm=ppo", "no step for the policy"),
        ("", "algorithm=dvpo", "needs a value model"),
        ("critic: {path: a/b, warmup_steps: 1}", "algorithm=dvpo", "frozen"),
        ("critic: {placement: joint, warmup_steps: 1}", "algorithm=ppo", "trained with the policy"),
        ("", "critic.warmup_steps=1", "grpo has no critic"),
        ("train: {epochs: 2}", "algorithm=sft", "set train.data_epochs"),
        ("", "model={quantization: 4bit, lora: null}", "needs 'lora'"),
        ("", "train.steps='20'", "without quotes"),
        ("train:\n  steps:\xa01", "seed=0", "line 6 has a no-break space"),
        ("```", "seed=0", "code fence"),
        ("seed: !!int one", "seed=0", "not of its type"),
        ("a: &a [*a]", "seed=0", "line 5: an alias stands inside"),
        ("a: " + "[" * 60, "seed=0", "line 5: the values are nested over 50 levels"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "seed=0",
            "with its aliases written out",
        ),
        pytest.param("#" * 2**20, "seed=0", "over 1 MiB", id="large"),
        ("", "data.encoding=windows", "no text encoding"),
        ("", "data={train: null, split: a, mix: {a: a.csv}}", "into each part"),
        ("", "eval.sets.a={path: a.csv, held_out: 0.1}", "either 'path'"),
        ("", "eval.sets.a={split: test, held_out: 0.1}", "Remove 'split'"),
        ("", "data=s3://bucket/train.jsonl", "URL"),
    ],
)
def test_mistakes_are_named(tmp_path, text, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path, text, override)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_recipes_saved_on_windows(tmp_path, encoding):
    expected = load(tmp_path, text := "tracking: {name: café}")
    (tmp_path / "recipe.yaml").write_bytes((MINIMAL + text).replace("\n", "\r\n").encode(encoding))
    assert load_recipe(tmp_path / "recipe.yaml") == expected


def test_an_override_changes_only_one_use_of_an_alias(tmp_path):
    text = "eval: {sets: {a: &a {path: a.csv, limit: 1}, b: *a, c: {<<: *a, limit: 3}}}"
    sets = load(tmp_path, text, "eval.sets.b.limit=2").eval.sets
    assert [each.limit for each in sets.values()] == [1, 2, 3]


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/**/*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_are_valid_and_resolve_to_themselves(path):
    recipe = load_recipe(path)
    assert schema.Recipe.model_validate(recipe.model_dump(mode="json")) == recipe


def test_a_shorthand_override_keeps_the_rest_of_its_section(tmp_path):
    sections = ["model.lora=null", "data.shuffle=false", "algorithm.clip_high=0.3", "eval.sets.a={limit: 2}"]
    recipe = load(
        tmp_path, "", *sections, "model=c/d", "data=u.jsonl", "algorithm=rloo", "eval.sets.a=a.jsonl"
    )
    assert (recipe.model.lora, recipe.data.shuffle, recipe.eval.sets["a"].limit) == (None, False, 2)
    assert (recipe.model.path, recipe.algorithm.name) == ("c/d", "rloo")
    assert recipe.algorithm.departures_from_preset() == {"clip_high": 0.3}


def test_a_recipe_in_another_code_page_is_read_and_announced(tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_bytes((MINIMAL + "tracking: {name: Odpověď}\n").encode("cp1250"))
    assert load_recipe(tmp_path / "recipe.yaml").tracking.name == "Odpověď"
    assert "was read as cp1250" in capsys.readouterr().err


def test_passes_over_the_data_are_not_taken_for_epochs(recipe):
    with pytest.raises(InputError, match="data are 'data_epochs'") as caught:
        load_recipe(recipe, ["train.total_epochs=2"])
    assert "Did you mean" not in str(caught.value)


def test_a_huge_flat_recipe_is_refused_before_it_is_read_to_the_end(tmp_path):
    (tmp_path / "recipe.yaml").write_text(MINIMAL + "x: [" + "1," * 400_000 + "[ broken")
    with pytest.raises(InputError, match="over 50,000 values"):
        load_recipe(tmp_path / "recipe.yaml")


def test_an_emoji_in_a_recipe_that_was_written_as_json(recipe):
    assert load_recipe(recipe, [r'tracking.name="\ud83d\ude00"']).tracking.name == "\U0001f600"


def test_a_renamed_key_works_by_either_name_and_the_later_one_wins(recipe):
    old, new = "algorithm.correction=none", "algorithm.importance_correction=sequence_masked"
    assert load_recipe(recipe, [new, old]).algorithm.importance_correction == "none"
    assert load_recipe(recipe, [old, new]).algorithm.correction == "sequence_masked"
    recipe.with_name("a.yaml").write_text(
        "extends: recipe.yaml\ntrain: {schedule: linear, min_lr_ratio: 0.1}"
    )
    recipe.with_name("b.yaml").write_text("extends: a.yaml\ntrain: {final_rate_share: 0.2}")
    assert load_recipe(recipe.with_name("b.yaml")).train.min_lr_ratio == 0.2
    recipe.with_name("b.yaml").write_text(
        "extends: a.yaml\ntrain: {final_rate_share: 0.2, min_lr_ratio: 0.3}"
    )
    with pytest.raises(InputError, match="Keep only one"):
        load_recipe(recipe.with_name("b.yaml"))
