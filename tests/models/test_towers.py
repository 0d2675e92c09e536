"""A model with a vision tower: what the tower computes, and what is saved and loaded."""

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rlhf.commands.export import export
from rlhf.generation.interface import Request, Sampling
from rlhf.models.adapters import tower_names
from tests.helpers import (
    branching_episodes,
    episode_of,
    generate,
    logprobs_of,
    make_engine,
    make_learner,
    policy_batch,
    relative_error,
    stock_logprobs,
    stock_model,
    stock_twin,
    transfer,
)


def prompt_of(episode):
    return episode.sequences[0].before(len(episode.sequences[0]) - episode.action_count)


def assert_as_stock(learner, stock, episodes):
    for episode, logprobs in zip(episodes, logprobs_of(learner, episodes), strict=True):
        np.testing.assert_allclose(logprobs, stock_logprobs(stock, episode).detach(), atol=2e-4)


@pytest.mark.parametrize("architecture", ["qwen3_5_vl", "gemma3_vl", "mistral3"])
def test_stock_pefts_adapter_on_every_linear_layer_loads(model_folder, tmp_path, architecture):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(stock_model(folder := model_folder(architecture)), config).eval()
    stock.save_pretrained(tmp_path)
    assert_as_stock(make_learner(tmp_path, perturbed=False), stock, branching_episodes(folder)[3:5])


def test_an_adapter_for_the_text_class_loads(model_folder, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(model_folder("qwen3_5_vl"))
    assert not hasattr(text.config, "vision_config")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    (stock := peft.get_peft_model(text, config).eval()).save_pretrained(tmp_path)
    episode = branching_episodes()[2]
    ids = torch.tensor(episode.sequences[0].token_ids).long()
    expected = stock(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-3:, 0]
    (actual,) = logprobs_of(make_learner(tmp_path, perturbed=False), [episode])
    np.testing.assert_allclose(actual, expected.detach(), atol=2e-4)


@pytest.mark.parametrize("architecture", ["qwen3_5_moe_vl", "gemma3_vl", "smolvlm"])
def test_an_export_keeps_the_tower_and_the_processor(model_folder, tmp_path, architecture):
    learner = make_learner(folder := model_folder(architecture))
    stock_twin(learner, folder, tmp_path)
    episodes = branching_episodes(folder)[3:5]
    assert_as_stock(learner, peft.AutoPeftModel.from_pretrained(tmp_path / "twin").eval(), episodes)
    export(tmp_path / "twin", merged := tmp_path / "merged", True, "float32", False)
    assert_as_stock(learner, stock_model(merged), episodes)  # which takes the processor from there too
    assert load_file(merged / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()


@pytest.mark.parametrize("lora", [True, False])
def test_a_tower_that_is_trained_gets_the_stock_gradient_and_the_sampler_follows(
    model_folder, tmp_path, lora
):
    folder, settings = model_folder("qwen3_vl"), {"train_tower": True}
    learner, episodes = make_learner(folder, lora, model=settings), branching_episodes(folder)
    stock = stock_twin(learner, folder, tmp_path)
    for episode in episodes:
        (-torch.tensor(episode.advantages) * stock_logprobs(stock, episode)).sum().backward()
    expected = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight.grad
        for name, weight in stock.named_parameters()
        if weight.requires_grad and name in tower_names(stock)
    }
    learner.accumulate_gradient("policy", policy_batch(episodes, correction="none"))
    actual = learner.optimizers["policy"].gradients()
    assert relative_error({name: actual[name] for name in expected}, expected) < 1e-4

    engine, context = make_engine(folder, lora, **settings), prompt_of(episodes[0])
    request = Request(context.token_ids, Sampling(4), 0, media=context.media)
    generate(engine, [request])
    transfer(learner, engine, 1)
    sampled = episode_of(context, *generate(engine, [request]))
    np.testing.assert_allclose(sampled.sampler_logprobs, logprobs_of(learner, [sampled])[0], atol=2e-4)


def test_a_quantized_model_samples_what_it_learns_from(model_folder):
    folder, settings = model_folder("smolvlm"), {"quantization": "4bit"}
    learner, engine = make_learner(folder, model=settings), make_engine(folder, **settings)
    transfer(learner, engine, 1)
    context = prompt_of(branching_episodes(folder)[0])
    sampled = episode_of(
        context, *generate(engine, [Request(context.token_ids, Sampling(6), 0, media=context.media)])
    )
    np.testing.assert_allclose(sampled.sampler_logprobs, logprobs_of(learner, [sampled])[0], atol=1e-3)
