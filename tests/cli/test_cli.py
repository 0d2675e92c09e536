import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import transformers

from rlhf.cli import main
from rlhf.recipe.loading import load_recipe
from tests.helpers import read_lines, rlhf_command, run_command

ROOT = Path(__file__).parents[2]


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if weights load or Ray starts."""
    monkeypatch.setattr("rlhf.training.launch.open_runtime", lambda *_: pytest.fail("workers were started"))
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *_: pytest.fail("weights")
    )


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=1", "Did you mean 'steps'?"),
        ("data.train=gone.jsonl", "gone.jsonl does not exist"),
        ("eval.sets.test.path=gone.parquet", "gone.parquet does not exist"),
        ("model.path=./gone", "gone/config.json"),
        ("rewards.0.function=gone.py:score", "gone.py does not exist"),
        ("rewards.0.function=broken.py:score", "does not import: ModuleNotFoundError"),
        ("data.train=long.jsonl", "long.jsonl line 2 is too long: 606 tokens, where 504 fit"),
        ("rollout.max_new_tokens=512", "lower max_new_tokens"),
        ("rollout.max_prompt_tokens=5", "Raise rollout.max_prompt_tokens"),
        ("rollout.cache_tokens=20", "Raise rollout.cache_tokens"),
        ("model.lora.target_modules=[q_proj, v_prj]", "no 'v_prj'. Did you mean 'v_proj'?"),
        ("data.train=~data/rows.jsonl", "~data/rows.jsonl does not exist"),
        ("rollout.stop_token_ids=[999]", "999"),
    ],
)
def test_mistakes_stop_before_weights_load(
    recipe, tmp_path, monkeypatch, capsys, no_weights, command, override, message
):
    monkeypatch.chdir(tmp_path)
    Path("broken.py").write_text("import no_such_module")
    Path("long.jsonl").write_text(json.dumps({"prompt": "a"}) + "\n" + json.dumps({"prompt": "a" * 600}))
    capsys.readouterr()
    assert main([command, str(recipe), override]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not Path("run").exists()


def test_check_prints_the_plan_and_writes_nothing(recipe, capsys, no_weights):
    assert main(["check", str(recipe), "train.epochs=2", "train.minibatch_episodes=5"]) == 0
    plan = capsys.readouterr().out
    assert "7 prompts" in plan and "12 episodes" in plan and "24 optimiser updates" in plan
    assert not recipe.with_name("run").exists()


def test_a_cluster_section_is_ignored_locally(recipe, capsys):
    assert main(["train", str(recipe), "cluster.pools.main.gpus=8", "train.steps=1", "--local"]) == 0
    assert "policy 1 x torch on this machine" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("removed", "message"), [("model.safetensors", "the weights"), ("tokenizer*", "tokenizer")]
)
def test_an_incomplete_model_is_refused(recipe, tmp_path, model_folder, capsys, removed, message):
    folder = shutil.copytree(model_folder(), tmp_path / "model", ignore=shutil.ignore_patterns(removed))
    assert main(["train", str(recipe), "--local", f"model.path={folder}"]) == 2
    assert message in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    imports = run_command([sys.executable, "-X", "importtime", "-m", "rlhf", "--help"])
    assert "train" in imports.stdout
    assert not {line.split()[-1] for line in imports.stderr.splitlines()} & {
        "torch",
        "ray",
        "transformers",
        "wandb",
    }


def test_local_needs_neither_ray_nor_wandb_and_stops_at_a_breakpoint(recipe):
    recipe.with_name("reward.py").write_text(
        "import time\nseen = []\n"
        "def score(answer):\n    if not seen:\n        seen.append(breakpoint())\n    return 1"
    )
    program = (
        "import sys; sys.modules.update(ray=None, wandb=None); from rlhf.cli import main; sys.exit(main())"
    )
    command = [
        sys.executable,
        "-c",
        program,
        "train",
        recipe,
        "--local",
        "tracking.wandb=auto",
        "rewards.0.timeout_seconds=1",
    ]
    result = run_command(command, input="!time.sleep(1.5)\np 'answer is ' + answer\ncontinue\n")
    assert result.returncode == 0, result.stderr
    assert "answer is 8" in result.stdout and "unscored" not in result.stdout


def test_init_writes_the_quickstart_and_replaces_nothing(tmp_path):
    assert main(["init", str(tmp_path / "new")]) == 0
    recipe = load_recipe(tmp_path / "new/quickstart.yaml")
    training, held_out = (
        read_lines(Path(path)) for path in (recipe.data.train, recipe.eval.sets["test"].path)
    )
    assert (len(held_out), len({row["prompt"] for row in training + held_out})) == (64, 432)
    assert main(["init", str(tmp_path / "new")]) == 2


def test_the_wheel_carries_the_starter(tmp_path, model_folder):
    built = run_command([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "installed")
    where = {"cwd": tmp_path / "installed"}  # `python -m` finds the package here first
    assert run_command(rlhf_command("init", "mine"), **where).returncode == 0
    checked = run_command(
        rlhf_command("check", "mine/quickstart.yaml", f"model.path={model_folder()}"), **where
    )
    assert "368 prompts" in checked.stdout, checked.stderr
