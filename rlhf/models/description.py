"""What can be known about a model without its weights."""

import contextlib
import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlhf.data.chat import Renderer
from rlhf.errors import InputError, describe
from rlhf.models.source import Location, Source, find_source
from rlhf.recipe.data import TemplateSettings
from rlhf.recipe.models import ModelSettings


@dataclass(frozen=True)
class ModelDescription:
    """A model's config, tokenizer and stop ids, without its weights."""

    source: Source
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]

    def renderer(self, settings: TemplateSettings) -> Renderer:
        """On `auto`, a model that rlhf trained is given its prompts as it was then."""
        if (record := self.source.record) and settings.chat_template == "auto":
            arguments = record.template_kwargs | settings.template_kwargs
            settings = TemplateSettings(chat_template=record.chat_template, template_kwargs=arguments)
        return Renderer(self.tokenizer, settings)

    @property
    def vocabulary_size(self) -> int:
        """Output layers are often padded past the tokenizer. Those ids are never sampled."""
        known = max(self.tokenizer.get_vocab().values()) + 1
        return min(known, self.embedding_count)

    @property
    def embedding_count(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def context_length(self) -> int | None:
        text = self.config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        # Past this length LongRoPE's frequencies depend on the longest row of a batch,
        # so sampler and learner would disagree.
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        lengths = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        return next((length for length in lengths if length and length > 0), None)


def describe_model(settings: ModelSettings) -> ModelDescription:
    """Reads a model's configuration and tokenizer."""
    source, trust = find_source(settings.path, settings.revision), settings.trust_remote_code
    try:
        config = AutoConfig.from_pretrained(source.base.path, **source.base.options(trust))
        tokenizer = AutoTokenizer.from_pretrained(
            source.tokenizer.path, config=config, **source.tokenizer.options(trust)
        )
        if not tokenizer.chat_template and (file := source.tokenizer.find("chat_template.json")):
            tokenizer.chat_template = json.loads(Path(file).read_bytes())["chat_template"]  # the processor's
        stop_ids = _stop_ids(source.base, config, tokenizer)
    except Exception as error:  # the hub client and each file format have errors of their own
        cause = describe(error).splitlines()[0]
        raise InputError(
            f"Cannot load the model '{source.base.path}'. Check its name, revision and your access. {cause}"
        ) from None
    if not set(tokenizer.get_vocab()) - set(tokenizer.added_tokens_encoder):
        raise InputError(f"The model '{settings.path}' has no tokenizer files. Save its tokenizer there.")
    return ModelDescription(source, config, tokenizer, stop_ids)


def build_skeleton(settings: ModelSettings, description: ModelDescription) -> PreTrainedModel:
    """The model's modules, with no memory behind their weights."""
    try:
        with torch.device("meta"):
            config = copy.deepcopy(description.config)
            return AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    except ValueError as error:
        raise InputError(
            f"'{settings.path}' is no causal language model. {describe(error).splitlines()[0]}"
        ) from None


def _stop_ids(
    location: Location, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """Every id that any of the model's files calls an end. No other generation setting is inherited."""
    sources: list[Any] = [tokenizer, config, config.get_text_config()]
    with contextlib.suppress(OSError):
        sources.append(GenerationConfig.from_pretrained(location.path, revision=location.revision))
    declared = [getattr(source, "eos_token_id", None) for source in sources]
    listed = [ids if isinstance(ids, list | tuple) else [ids] for ids in declared if ids is not None]
    return frozenset(token for ids in listed for token in ids)
