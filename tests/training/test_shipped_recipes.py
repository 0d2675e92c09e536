"""Every recipe for a CPU runs two steps, in a copy of recipes/ and with tiny models for those of the hub."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from rlhf.cli import main
from rlhf.recipe.loading import load_recipe
from rlhf.recipe.presets import PRESETS
from tests import tiny
from tests.helpers import need, read_lines, train

RECIPES = Path(__file__).parents[2] / "recipes"
HUB_MODELS = (
    *("Qwen/Qwen3-1.7B", "distilbert/distilgpt2"),
    *("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"),
)
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# A model that has had two steps solves nothing, and some recipes need right and wrong replies.
BY_CHANCE = """
def score(response, episode):
    lines = [0.5 for line in response.split("\\n") if line.strip()]
    return {"score": int(episode.action_ids.sum()) % 2, "lines": lines}
"""
LUCKY = "float(is_out and self.is_alive)", "float(is_out and ord(action[:1] or 'a') % 2)"
SHORT = "train.steps=2", "tracking.wandb=disabled", "rollout.prompts_per_step=2"
BRIEFLY = {
    "archer": ["critic.warmup_steps=1", "algorithm={critic_updates: 2, turns_per_update: 4}"],
    **{name: ["train.minibatch_episodes=8"] for name in ("gspo", "cispo")},
    "t1": ["rollout.samples_per_prompt=4"],
}
SAMPLE = "sample methods/grpo.yaml --local --limit 4 -o methods/data/"
NAMED = re.compile(r"^algorithm:\s*\{?(?:name: )?(\w+)", re.MULTILINE)
MADE_FIRST = ("pretrain", "guess_values", "value_model", "success_model")
# Scripts, commands and recipes, each after what it needs.
CHAINS = {
    "arithmetic": [
        "quickstart.yaml output_dir=../runs/quickstart",
        "arithmetic/make_pairs.py ../runs/quickstart",
        *("arithmetic/value_model.yaml", "arithmetic/dvpo.yaml"),
        *("arithmetic/teacher.yaml", "arithmetic/distill.yaml"),
    ],
    "sentiment": ["sentiment/remax.yaml", "sentiment/ppo.yaml"],
    "apps": ["apps/make_calls.py", "apps/sft.yaml", "apps/loop.yaml algorithm.min_advantage=0"],
    "vision": [
        "vision/circles.py",
        "vision/circles.yaml",
        "vision/gui.yaml rollout.max_new_tokens=2 rollout.samples_per_prompt=2 algorithm.kl_coef=0.1",
    ],
    "workspace": [
        "workspace/make_tasks.py",
        "workspace/mend.yaml rollout.max_new_tokens=2 rollout.samples_per_prompt=2",
    ],
    "self_play": ["self_play/nim.yaml"],
    "pipeline": [
        "pipeline/make_data.py",
        *(
            f"pipeline/{name}.yaml"
            for name in ("sft", "reward_model", "hydra_ppo", "dpo", "value_model", "dvpo")
        ),
        *(f"pipeline/{name}.yaml" for name in ("hydra_sft", "ipo", "simpo", "orpo", "kto")),
    ],
    "suite": [
        "suite/tasks.py",
        *(f"suite/{each.name}" for each in sorted(RECIPES.glob("suite/*.yaml"))),
    ],
    "methods": [
        *("methods/make_start.py", "methods/pretrain.yaml", f"{SAMPLE}samples.jsonl"),
        f"{SAMPLE}branches.jsonl algorithm.branch.at=lines",
        "sample methods/ppo_guessing.yaml --local --limit 4 -o methods/data/guesses.jsonl",
        *("methods/guess_values.yaml", "methods/value_model.yaml", "methods/success_model.yaml"),
        *(f"methods/{e.name}" for e in sorted(RECIPES.glob("methods/*.yaml")) if e.stem not in MADE_FIRST),
    ],
}


@pytest.fixture
def copy(tmp_path, monkeypatch, model_folder):
    made = shutil.ignore_patterns("data", "pairs.jsonl", "calls.jsonl")
    folder = shutil.copytree(RECIPES, tmp_path / "recipes", ignore=made)
    model = tiny.save_model("llama", tmp_path / "model", max_position_embeddings=4096)
    classifier = tiny.save_classifier(
        tmp_path / "classifier", "bert", id2label={0: "NEGATIVE", 1: "POSITIVE"}
    )
    for file in folder.rglob("*.yaml"):
        text = (
            file.read_text()
            .replace(CLASSIFIER, str(classifier))
            .replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(model_folder("smolvlm")))
        )
        for name in HUB_MODELS:
            text = text.replace(name, str(model))
        file.write_text(text)
    for name in ("arithmetic/reward.py", "methods/chains.py"):
        (folder / name).write_text((folder / name).read_text() + BY_CHANCE)
    (folder / "suite/tasks.py").write_text((folder / "suite/tasks.py").read_text().replace(*LUCKY))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return folder


def test_no_recipe_is_left_out():
    shipped = {
        str(each.relative_to(RECIPES)) for each in RECIPES.rglob("*.yaml") if each.parent.name != "cluster"
    }
    assert shipped <= {line.split()[0] for chain in CHAINS.values() for line in chain}


def test_every_preset_has_a_recipe():
    names = {each for file in RECIPES.rglob("*.yaml") for each in NAMED.findall(file.read_text())}
    assert PRESETS.keys() - names == {"frozen"}  # which `experience` implies


@pytest.mark.parametrize("chain", CHAINS)
def test_each_recipe_runs_two_steps(copy, monkeypatch, chain):
    need(chain != "vision" or shutil.which("chromedriver"), "Chromium's driver is not installed")
    for first, *rest in map(str.split, CHAINS[chain]):
        if first.endswith(".py"):
            monkeypatch.setattr(sys, "argv", [first, *rest])
            sys.path.append(str((copy / first).parent))
            runpy.run_path(first, run_name="__main__")
            for file in copy.glob("methods/data/*.jsonl"):
                file.write_text("".join(file.read_text().splitlines(keepends=True)[:64]))
        elif first.endswith(".yaml"):
            recipe = load_recipe(first)
            few = [f"eval.sets.{name}.limit=2" for name in recipe.eval.sets]
            few += BRIEFLY.get(recipe.algorithm.name, [])
            few += [f"experience.embedder={copy.with_name('classifier')}"] if recipe.experience else []
            lines = [line for line in train(first, *SHORT, *few, *rest) if line["step"]]
            trains = recipe.algorithm.requirements.changes_weights
            assert [line["train/updates"] > 0 for line in lines][1:] == [trains], first
        else:
            assert main([first, *rest]) == 0 and read_lines(Path(rest[rest.index("-o") + 1]))
