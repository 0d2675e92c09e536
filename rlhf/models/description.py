"""What can be known about a model without its weights."""

import contextlib
import copy
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlhf.data.chat import Renderer
from rlhf.data.image_tokens import ImageTokens
from rlhf.errors import InputError, describe, suggest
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
    processor_kwargs: dict[str, Any]
    images: ImageTokens | None  # None for a text model

    def renderer(self, settings: TemplateSettings) -> Renderer:
        """On `auto`, a model that rlhf trained is given its prompts as it was then."""
        if (record := self.source.record) and settings.chat_template == "auto":
            arguments = record.template_kwargs | settings.template_kwargs
            settings = TemplateSettings(chat_template=record.chat_template, template_kwargs=arguments)
        return Renderer(self.tokenizer, settings, self.images, self.stop_ids)

    @property
    def auto_class(self) -> Any:
        return AutoModelForImageTextToText if has_tower(self.config) else AutoModelForCausalLM

    @property
    def has_text_class(self) -> bool:
        """Whether `AutoModelForCausalLM` would load this checkpoint without its tower."""
        own = self.auto_class._model_mapping.get(type(self.config), None)
        return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), own) is not own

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
    options = ((source.record and source.record.processor_kwargs) or {}) | settings.processor_kwargs
    images = None
    if has_tower(config) and (patch_id := getattr(config, "image_token_id", None)) is not None:
        images = ImageTokens(partial(_load_processor, source.base, trust, options), patch_id)
    return ModelDescription(source, config, tokenizer, stop_ids, options, images)


def has_tower(config: PreTrainedConfig) -> bool:
    """Whether this is a text decoder with a vision tower."""
    parts = (getattr(config, name, None) for name in ("text_config", "vision_config"))
    return all(each is not None for each in parts) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _load_processor(location: Location, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    try:
        from transformers import AutoProcessor

        processor = AutoProcessor.from_pretrained(
            location.path, **location.options(trust_remote_code), **options
        )
    except Exception as error:  # the hub client and each file format have errors of their own
        raise InputError(
            f"Cannot load the processor of '{location.path}', which images need. Check its files, and add "
            f"the extra 'rlhf[vision]'. {' '.join(describe(error).split()):.200}"
        ) from None
    known = {
        *vars(processor),
        *processor.image_processor.to_dict(),
        *processor.image_processor.valid_kwargs.__annotations__,
    }
    if unknown := options.keys() - known:  # it would ignore them
        raise InputError(
            f"model.processor_kwargs: the processor has no '{min(unknown)}'. {suggest(min(unknown), known)}"
        )
    return processor


def build_skeleton(settings: ModelSettings, description: ModelDescription) -> PreTrainedModel:
    """The model's modules, with no memory behind their weights."""
    try:
        with torch.device("meta"):
            config = copy.deepcopy(description.config)
            trust, auto_class = settings.trust_remote_code, description.auto_class
            has_own_code = trust and auto_class.__name__ in getattr(config, "auto_map", ())
            revision = {"code_revision": description.source.base.revision} if has_own_code else {}
            return auto_class.from_config(config, trust_remote_code=trust, **revision)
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
