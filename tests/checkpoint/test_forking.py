"""Going on from another run's checkpoint, and from one whose code has been edited."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.checkpoint.code_changes import code_fingerprints
from rlhf.recipe.loading import load_recipe
from tests.helpers import without_times


def train(settings, *overrides):
    return rlhf.read_run(rlhf.train(settings, overrides, local=True))


def fork(settings, *overrides):
    return train(settings, "train.resume=run/checkpoints/step-000002", "output_dir=fork", *overrides)


def state(run, step, role="policy"):
    return load_file(run.checkpoints[step] / f"{role}.safetensors")


def tasks(run):
    return [each["task"] for each in run.episodes() if each["sample"] == 0]


@pytest.mark.parametrize(
    "overrides", [[], ["algorithm=ppo", "algorithm.kl_target=0.01"], ["algorithm.replay=groups"]]
)
def test_a_fork_with_no_change_is_the_unbroken_run(settings, overrides):
    whole, forked = train(settings, *overrides), fork(settings, *overrides)
    torch.testing.assert_close(state(forked, 4), state(whole, 4), rtol=0, atol=0)
    assert without_times(forked.path) == without_times(whole.path)[3:]
    assert json.loads(Path("fork/fork.json").read_text())["settings"] == {}


def test_a_new_rate_keeps_adams_state_the_reference_and_the_place_in_the_data(settings, capsys):
    settings["data"] = [{"prompt": f"what is {n}?"} for n in range(18)]
    whole, forked = train(settings), fork(settings, "train.learning_rate=0.005")
    assert "changed    train.learning_rate: 0.01 -> 0.005" in capsys.readouterr().out
    record = json.loads(Path("fork/fork.json").read_text())
    assert (
        record["settings"] == {"train.learning_rate": {"before": 0.01, "after": 0.005}}
        and record["step"] == 2
    )
    assert forked.curve("policy/kl")[3] == whole.curve("policy/kl")[3] > 0
    assert {float(each) for key, each in state(forked, 4).items() if key.endswith("/step")} == {4}
    longer = fork(settings, "train.learning_rate=0.005", "train.steps=6")  # from its own newest checkpoint
    assert len({*tasks(whole)[:6], *tasks(longer)}) == 18 and longer.curve("train/learning_rate")[6] == 0.005
    with pytest.raises(rlhf.InputError, match=r"With train\.resume=\S+step-000006 too, the run is forked"):
        fork(settings, "train.learning_rate=0.5", "train.steps=8")


def test_one_step_at_half_the_rate_moves_the_weights_half_as_far(settings):
    whole = train(settings, "train.checkpoint_every=1")
    forked = fork(settings, "train.learning_rate=0.005", "train.steps=3")
    start, theirs, ours = state(whole, 2), state(whole, 3), state(forked, 3)
    for key in (each for each in start if each.endswith(".weight")):
        torch.testing.assert_close(ours[key] - start[key], (theirs[key] - start[key]) / 2, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ([], ["algorithm=ppo"]),
        (["algorithm=ppo"], ["algorithm=rloo"]),
        (["algorithm.kl_coef=0"], ["algorithm.replay=groups", "rollout.prompts_per_step=2", "seed=3"]),
        (
            ["algorithm.replay=groups"],
            ["algorithm.replay=groups", "rewards=[{regex: '1'}]", "data=test.jsonl"],
        ),
        (["algorithm=sft", "rewards=[]", "eval=null"], ["rollout.one_copy=true"]),
    ],
)
def test_a_fork_may_change_its_algorithm_rewards_and_data(settings, earlier, later):
    whole, forked = (
        train(settings, *earlier, "train.steps=2"),
        fork(settings, *later, "train.learning_rate=0"),
    )
    weights = [
        {k: v for k, v in each.items() if k.endswith(".weight")}
        for each in (state(whole, 2), state(forked, 4))
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert [*forked.curve("reward/mean")] == [3, 4]


def test_a_new_kl_coefficient_replaces_the_adapted_one(settings):
    adaptive = "algorithm=ppo", "algorithm.kl_target=0.01"
    train(settings, *adaptive, "train.steps=2")
    assert fork(settings, *adaptive, "algorithm.kl_coef=0.5").curve("policy/kl_coef")[3] == 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.lora.alpha=16", "model.lora.alpha: 8 -> 16"),
        ("model.lora=null", "model.lora.rank: 4 -> None"),
        ("critic.loss=hl_gauss", "critic.loss: squared -> hl_gauss"),
        ("critic.placement=joint", "gives logprobs -> a policy that gives logprobs and values"),
        ("algorithm=archer", "the kind of critic"),
    ],
)
def test_what_the_weights_do_not_allow_is_refused(settings, change, message):
    train(settings, "algorithm=ppo", "train.steps=2", "eval=null")
    with pytest.raises(rlhf.InputError, match=re.escape(message)):
        fork(settings, "algorithm=ppo", "critic.warmup_steps=0", change)
    assert not Path("fork/metrics.jsonl").exists()


def warning(settings, capsys, steps):
    train(settings, f"train.steps={steps}", "eval=null")
    return re.findall(r"your code has changed since step \d+: (\S+)\. ", capsys.readouterr().out)


def test_an_edit_to_a_file_or_to_what_it_imports_is_noticed(settings, capsys):
    Path("forking_helper.py").write_text("SCALE = 1\n")
    source = "import forking_helper\n\ndef score(response):\n    return len(response)\n"
    Path("reward.py").write_text(source)
    assert warning(settings, capsys, 1) == []
    Path("reward.py").write_text(f"# A comment.\n{source}\n")
    assert warning(settings, capsys, 2) == []
    Path("forking_helper.py").write_text("SCALE = 2\n")
    assert warning(settings, capsys, 2) == warning(settings, capsys, 3) == ["reward.py"]
    assert warning(settings, capsys, 4) == []


def test_an_edit_to_a_closure_is_noticed_and_its_state_is_not(settings, capsys):
    def made(scale, power=1):
        seen = []

        def size(text):
            return len(text) ** power

        def score(response):
            seen.append(response)
            return scale * size(response)

        return score

    first = made(1)
    for steps, (reward, expected) in enumerate(
        [(first, []), (first, []), (made(1), []), (made(1, 2), ["score"])], 1
    ):
        assert warning(settings | {"rewards": [reward]}, capsys, steps) == expected


def test_edits_to_inherited_code_and_to_patterns_are_noticed(settings):
    source = """
import re
PATTERN = re.compile("a")
class Base:
    @staticmethod
    def size(text): return 1
    def __call__(self, response): return self.size(PATTERN.sub("", response))
class Reward(Base): pass
"""

    def fingerprint(text):
        exec(text, scope := {"__name__": "cell"})
        return code_fingerprints(load_recipe(settings | {"rewards": [scope["Reward"]()]}))["Reward"]

    variants = [
        source,
        source.replace('"a"', '"b"'),
        source.replace("return 1", "return 2"),
        source.replace('sub(""', 'sub("x"'),
    ]
    assert len({*map(fingerprint, variants)}) == 4 and fingerprint(source) == fingerprint(source)


def test_a_fork_forgets_episodes_that_other_code_has_scored_and_needs_a_step_to_make(settings):
    train(
        settings | {"rewards": [lambda response: len(response)]}, "algorithm.replay=groups", "train.steps=2"
    )
    settings |= {"rewards": [lambda response: 100 + len(response)]}
    with pytest.raises(rlhf.InputError, match="would learn nothing"):
        fork(settings, "train.steps=2")
    assert fork(settings, "algorithm.replay=groups").curve("replay/episodes")[3] == 0
