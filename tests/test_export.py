import pytest
import torch
from safetensors.torch import load_file

from rlhf.cli import main
from tests.helpers import stock_classifier, stock_model, train

IDS = torch.arange(4, 24)[None]


def export(*arguments):
    return main(["export", *map(str, arguments)])


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3"])
def test_merged_weights_give_the_adapters_logits_without_peft(tmp_path, offline, model_folder, architecture):
    final = offline("sft", f"model={model_folder(architecture)}", "train.steps=2")
    assert export(final.parent, tmp_path / "merged", "--merge") == 0
    assert not list((tmp_path / "merged").glob("adapter*")) and (tmp_path / "merged/tokenizer.json").exists()
    models = stock_model(tmp_path / "merged"), stock_model(final, model_folder(architecture))
    torch.testing.assert_close(*(model(input_ids=IDS).logits for model in models), atol=1e-4, rtol=1e-4)


def test_a_merged_reward_model_is_a_stock_classifier_and_still_a_reward(recipe, tmp_path, offline):
    final = offline("reward_model")
    assert export(final, tmp_path / "merged", "--merge") == 0
    models = stock_classifier(tmp_path / "merged"), stock_classifier(final, num_labels=1)
    torch.testing.assert_close(*(model(input_ids=IDS).logits for model in models), atol=1e-4, rtol=1e-4)
    rewards = f"rewards=[{{model: {final}, id: adapter}}, {{model: {tmp_path}/merged}}]"
    first = train(recipe, rewards, "train.steps=1")[0]
    assert first["eval/test/component/merged"] == pytest.approx(
        first["eval/test/component/adapter"], abs=1e-3
    )


@pytest.mark.parametrize("overrides", [(), ("model.lora=null",)])
def test_a_checkpoint_exports_as_the_run_would_have_ended_there(tmp_path, offline, overrides):
    assert (
        export(offline("reward_model", *overrides).parent / "checkpoints/step-000010", tmp_path / "ten") == 0
    )
    ours, theirs = (
        load_file(next(folder.glob("*.safetensors")))
        for folder in (tmp_path / "ten", offline("reward_model", *overrides, "train.steps=10"))
    )
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def test_bf16_and_refusals(tmp_path, offline, model_folder, capsys):
    final = offline("sft")
    assert export(final, tmp_path / "small", "--merge", "--dtype", "bfloat16") == 0
    assert {each.dtype for each in load_file(tmp_path / "small/model.safetensors").values()} == {
        torch.bfloat16
    }
    cases = {
        "already exists": (final, tmp_path / "small"),
        "There is no": (tmp_path / "gone", tmp_path / "new"),
        "not written by rlhf": (model_folder(), tmp_path / "new"),
        "Add --merge": (final, tmp_path / "new", "--dtype", "bfloat16"),
    }
    for message, arguments in cases.items():
        assert export(*arguments) == 2 and message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["small"]


@pytest.mark.parametrize("settings", [[], ["model.lora=null"]])
def test_weights_are_as_readable_as_the_files_beside_them(recipe, tmp_path, settings):
    train(recipe, "train.steps=1", *settings)
    files = [each for each in (tmp_path / "run").rglob("*") if each.is_file()]
    assert {each.stat().st_mode for each in files} == {recipe.stat().st_mode}
