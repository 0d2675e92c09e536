import peft
import pytest
import torch
from safetensors.torch import load_file

from rlhf.cli import main
from rlhf.errors import InputError
from rlhf.learning.learner import Learner
from rlhf.models.role import RoleSpec
from rlhf.recipe.train import TrainSettings
from tests.helpers import (
    episode_of,
    model_settings,
    read_lines,
    reply_of,
    stock_classifier,
    stock_logprobs,
    stock_model,
    train,
)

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


def logits_of(model):
    return model(input_ids=IDS).logits


@pytest.mark.parametrize("targets", ["[q_proj, lm_head]", "[embed_tokens]", "[embed_tokens, lm_head]"])
def test_an_adapter_on_tied_weights_merges_into_the_trained_policy(tmp_path, offline, model_folder, targets):
    base = model_folder("qwen3")
    final = offline("sft", f"model={base}", f"model.lora.target_modules={targets}", "train.steps=3")
    assert export(final, tmp_path / "merged", "--merge") == 0
    trained = logits_of(stock_model(final, base))
    assert (trained - logits_of(stock_model(base))).abs().max() > 0.1
    torch.testing.assert_close(logits_of(stock_model(tmp_path / "merged")), trained, atol=1e-5, rtol=1e-5)
    assert export(final, tmp_path / "near", "--average", 0.999999) == 0
    torch.testing.assert_close(
        *(logits_of(stock_model(each)) for each in (tmp_path / "near", base)), atol=1e-3, rtol=0
    )


def test_an_adapter_on_fused_experts_is_exported_evaluated_and_continued(recipe, tmp_path, model_folder):
    base, names = model_folder("qwen2_moe"), "[q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]"
    train(recipe, f"model={base}", f"model.lora.target_modules={names}", "train.steps=2")
    final = tmp_path / "run/final"
    assert export(final, tmp_path / "merged", "--merge") == 0
    torch.testing.assert_close(
        logits_of(stock_model(tmp_path / "merged")), logits_of(stock_model(final, base)), atol=1e-4, rtol=1e-4
    )
    assert main(["eval", str(final.parent), "--local"]) == 0
    ended = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    start, first, second = train(recipe, f"model={final}", "train.steps=2", f"output_dir={tmp_path}/next")
    assert start["eval/test/reward"] == ended["eval/test/reward"]
    assert first["policy/kl"] < 1e-8 < second["policy/kl"] and second["policy/logprob_gap"] < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_stock_adapter_on_the_head_is_continued(tmp_path, model_folder, architecture):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(stock_model(model_folder(architecture)), config).eval()
    adapted.save_pretrained(tmp_path)
    spec = RoleSpec("policy", model_settings(tmp_path), ("logprobs",))
    episode = episode_of([4, 5, 6], reply_of([7, 8]))
    (ours,) = Learner([spec], TrainSettings(), 1.0, 0).forward_only("policy", [episode], "logprobs")
    assert ours.tolist() == pytest.approx(stock_logprobs(adapted, episode).tolist(), abs=1e-4)

    adapted.get_output_embeddings().base_layer.weight.data += 1
    adapted.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="holds other weights"):
        Learner([spec], TrainSettings(), 1.0, 0)
