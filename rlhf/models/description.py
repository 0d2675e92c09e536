"""What can be known about a model without its weights."""

import contextlib
import copy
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

from rlhf.errors import InputError, describe
from rlhf.recipe.schema import ModelSettings


@dataclass(frozen=True)
class ModelDescription:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]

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


def source_options(settings: ModelSettings) -> dict[str, Any]:
    return {"revision": settings.revision or "main", "trust_remote_code": settings.trust_remote_code}


def describe_model(settings: ModelSettings) -> ModelDescription:
    folder = Path(settings.path)
    if folder.is_absolute() and not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise InputError(
                f"model.path: {folder} is an adapter. Merge it into its base and name the result."
            )
        raise InputError(
            f"model.path: there is no {folder / 'config.json'}. Name a model folder or hub model."
        )
    try:
        config = AutoConfig.from_pretrained(settings.path, **source_options(settings))
        tokenizer = AutoTokenizer.from_pretrained(settings.path, **source_options(settings))
        stop_ids = _stop_ids(settings, config, tokenizer)
    except Exception as error:  # the hub client and each file format have errors of their own
        cause = describe(error).splitlines()[0]
        raise InputError(
            f"model.path: cannot load '{settings.path}'. Check its name, revision and your access. {cause}"
        ) from None
    if not set(tokenizer.get_vocab()) - set(tokenizer.added_tokens_encoder):
        raise InputError(f"model.path: '{settings.path}' has no tokenizer files. Save its tokenizer there.")
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"model.path: '{settings.path}' is an encoder-decoder. Name a causal language model."
        )
    return ModelDescription(config, tokenizer, stop_ids)


def build_skeleton(settings: ModelSettings, description: ModelDescription) -> PreTrainedModel:
    """The model's modules, with no memory behind their weights."""
    try:
        with torch.device("meta"):
            config = copy.deepcopy(description.config)
            return AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    except ValueError as error:
        raise InputError(f"model.path: {describe(error).splitlines()[0]}") from None


def _stop_ids(
    settings: ModelSettings, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """Every id that any of the model's files calls an end. No other generation setting is inherited."""
    sources: list[Any] = [tokenizer, config, config.get_text_config()]
    with contextlib.suppress(OSError):
        sources.append(GenerationConfig.from_pretrained(settings.path, revision=settings.revision or "main"))
    declared = [getattr(source, "eos_token_id", None) for source in sources]
    listed = [ids if isinstance(ids, list | tuple) else [ids] for ids in declared if ids is not None]
    return frozenset(token for ids in listed for token in ids)
