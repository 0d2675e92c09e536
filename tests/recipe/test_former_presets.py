"""A run keeps the preset's values that it was started with, and a new run gets today's."""

import pytest
import yaml

import rlhf
from rlhf.recipe.loading import load_recipe, validate_saved
from rlhf.recipe.stored import read_stored

# What a recipe that named only the preset got from release 7f9bdb0.
THEN = {
    "remax": ["algorithm.kl_coef=0.05"],
    "oreal": ["algorithm.oreal.min_weight=0", "critic.warmup_steps=10"],
    "archer": [
        "algorithm={whiten: false, policy_updates: 3, turns_per_update: 32}",
        "critic.warmup_steps=20",
    ],
}


@pytest.mark.parametrize("name", THEN)
def test_a_stored_run_and_its_forks_go_on_with_their_own_values(recipe, tmp_path, name):
    own = [
        f"algorithm={name}",
        "eval=null",
        "train.steps=30",
        *["algorithm.critic_updates=1"] * (name == "archer"),
    ]
    then, now = (load_recipe(recipe, [*own, *more]) for more in (THEN[name], []))
    assert then.algorithm != now.algorithm
    rlhf.train(recipe, [*own, *THEN[name]], local=True, callbacks=[lambda *_: True])
    values = yaml.safe_load((file := tmp_path / "run/recipe.yaml").read_text())
    values["algorithm"].pop("oreal", None)  # which that release did not have
    file.write_text(file.read_text().splitlines(keepends=True)[0] + yaml.safe_dump(values))

    fork = [f"output_dir={tmp_path}/fork", f"train.resume={tmp_path}/run/checkpoints/step-000001"]
    stored = validate_saved(read_stored(tmp_path / "run"), file)
    for found in (load_recipe(recipe, own), load_recipe(recipe, [*own, *fork]), load_recipe(file), stored):
        assert (found.algorithm, found.critic) == (then.algorithm, then.critic)
    assert load_recipe(recipe, [*own, fork[0]]).algorithm == now.algorithm
