"""The options that vLLM is started with. No engine starts here."""

import dataclasses

import pytest
from vllm import AsyncEngineArgs

from rlhf.generation.interface import EngineSpec
from rlhf.generation.vllm.options import adapter_config, engine_options
from rlhf.models.description import describe_model
from rlhf.models.role import RoleSpec
from rlhf.recipe import rollout
from rlhf.recipe.models import LoraSettings, ModelSettings

SWITCH = "enable_lora_embedding_modules"
SINCE_THE_CPU_BUILD = {SWITCH, "masked_token_ids", "model_share_config"}


@pytest.mark.parametrize(
    ("targets", "asked"),
    [(None, False), (["q_proj"], False), (["q_proj", "lm_head"], True), (["model.embed_tokens"], True)],
)
def test_a_vllm_that_has_to_be_asked_for_adapters_on_embeddings_is_asked(
    model_folder, monkeypatch, targets, asked
):
    monkeypatch.setattr(AsyncEngineArgs, SWITCH, False, raising=False)  # as from 0.35
    settings = ModelSettings(path=str(model_folder()), lora=LoraSettings(target_modules=targets))
    spec = EngineSpec("vllm", RoleSpec("policy", settings, ("logprobs",)), rollout.RolloutSettings(), 100)
    model = describe_model(settings)
    assert engine_options(spec, model, adapter_config(settings, model))[SWITCH] is asked


def test_every_option_that_we_refuse_is_one_of_vllms():
    refused = {name.partition(".")[0] for name in (*rollout._VLLM_OWN, *rollout._VLLM_ALTERING)}
    assert refused - {each.name for each in dataclasses.fields(AsyncEngineArgs)} <= SINCE_THE_CPU_BUILD
