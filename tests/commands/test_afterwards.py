"""`rlhf chat`, `export --best`, the model card, `--version` and `--profile`."""

import gzip
import io
import json
from importlib import metadata
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlhf
from rlhf.cli import main
from rlhf.recipe.yaml_text import parse_yaml
from tests.helpers import read_lines, stock_model, train, write_lines


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"rlhf {metadata.version('rlhf')}\n"


def test_chat_answers_as_the_stock_model_does_with_the_runs_system_prompt(
    recipe, model_folder, tmp_path, monkeypatch, capsys
):
    train(recipe, "data.system_prompt=be brief", "eval=null", "train.steps=1")
    model, tokenizer = (
        stock_model(tmp_path / "run/final", model_folder()),
        transformers.AutoTokenizer.from_pretrained(model_folder()),
    )
    messages, expected = [{"role": "system", "content": "be brief"}], []
    for question in ("one?", "two?"):
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        unknown = list(range(len(tokenizer), model.config.vocab_size))
        tokens = model.generate(**inputs, max_new_tokens=5, do_sample=False, suppress_tokens=unknown or None)
        expected.append(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :])}
        )
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 0
    for source in ("run", "run/checkpoints/step-000001", "merged"):
        monkeypatch.setattr("sys.stdin", io.StringIO("one?\n\ntwo?\n/new\none?\n"))
        capsys.readouterr()
        assert main(["chat", str(tmp_path / source), "--temperature", "0", "--max-new-tokens", "5"]) == 0
        assert capsys.readouterr().out == "".join(f"{each}\n" for each in [*expected, expected[0]])


def test_the_best_checkpoint_is_exported_with_its_own_card(recipe, tmp_path, capsys):
    lines, run = train(recipe), tmp_path / "run"
    lines[2]["eval/test/reward"] = 7
    write_lines(run / "metrics.jsonl", *lines)
    assert main(["export", str(run), str(tmp_path / "best"), "--best"]) == 0
    assert "by eval/test/reward is step-000002" in capsys.readouterr().out
    saved = load_file(run / "checkpoints/step-000002/policy.safetensors")
    for key, weight in load_file(tmp_path / "best/adapter_model.safetensors").items():
        assert torch.equal(weight, saved[key.replace("base_model.model.", "policy/")])
    card = (tmp_path / "best/README.md").read_text()
    assert "for 2 steps" in card and "| 7.000 at step 2 |" in card and "step 4" not in card
    assert main(["export", str(run / "final"), str(tmp_path / "other"), "--best"]) == 2


def test_the_card_can_be_published_and_a_users_edit_stays(settings, tmp_path):
    Path("reward.py").write_text("def score(response, **_): return len(response)")
    settings["rewards"][0]["options"] = {"api_key": "sk-abcdef1234567890", "note": "```\n# injected"}
    settings["algorithm"]["kl_coef"] = 0
    file = rlhf.train(settings, local=True) / "README.md"
    card = ModelCard.load(file)
    assert card.data.library_name == "peft" and "grpo" in card.data.tags and "sk-abc" not in card.text
    assert str(tmp_path.parent) not in card.text
    recipe = parse_yaml(card.text.split("````yaml\n")[1].split("````")[0], "the card")
    assert recipe["rewards"][0]["function"] == "reward.py:score" and recipe["train"]["learning_rate"] == 0.01
    assert recipe["algorithm"]["kl_coef"] == 0
    assert f"{rlhf.read_run('run').curve('eval/test/reward')[4]:.3f} at step 4" in card.text
    assert "for 5 steps" in (rlhf.train(settings, ["train.steps=5"], local=True) / "README.md").read_text()
    file.write_text(edited := "Mine.\n" + file.read_text())
    rlhf.train(settings, ["train.steps=6"], local=True)
    assert main(["export", "run", "copy"]) == 0
    assert file.read_text() == Path("copy/README.md").read_text() == edited


def spans(file):
    return {each["name"] for each in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]}


def test_a_profile_has_every_role_and_tensorboard_every_step_once(recipe, tmp_path):
    command = ["train", str(recipe), "--local", "algorithm=ppo", "tracking.tensorboard=true"]
    assert main([*command, "train.steps=3", "--profile"]) == 0
    (file,) = (tmp_path / "run/profile").iterdir()
    assert file.name == "policy+reference+critic+generator.json.gz"
    assert {"policy", "reference", "critic", "generator", "aten::mm"} <= spans(file)
    (tmp_path / "run/checkpoints/step-000003/manifest.json").unlink()  # so step 3 is done again
    assert main(command) == 0
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("reward/mean")
    lines = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [(e.step, e.value) for e in events] == [
        (e["step"], pytest.approx(e["reward/mean"])) for e in lines
    ]
