"""Compares our head and the token tree with the stock model's own logits, at start-up."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import eager_mask

from rlhf.episode import Tokens
from rlhf.errors import InputError, describe
from rlhf.models.attention.decoder import States, attention_calls, padded_rows, row_states
from rlhf.models.attention.interface import (
    ATTENTION_KINDS,
    ATTENTION_NAME,
    RECURRENT_KINDS,
    TREE_KINDS,
    layer_kinds,
)
from rlhf.models.description import has_tower
from rlhf.models.fast_paths import fall_back, relative_error
from rlhf.models.head import LanguageHead
from rlhf.models.recurrent.gated_delta import MixBySegments, choose_scan, is_gated_delta
from rlhf.models.recurrent.mixers import find_mixers, take_over_mixers
from rlhf.models.recurrent.rows import MixAsRows
from rlhf.models.tree_pass import TreePass

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_PROBE_LENGTH, _PROBE_WINDOW = 10, 4
_UNROUNDED_NAME = "rlhf_unrounded"


@torch.no_grad()
def choose_pass(model: PreTrainedModel, head: LanguageHead, rough: bool, fast_paths: bool) -> TreePass | str:
    """Switches an eager model to the token tree if that is exact for it. Otherwise returns why not.

    `rough` says that the model rounds its activations, whatever its dtype.
    """
    tolerance = _TOLERANCE[torch.bfloat16 if rough else model.dtype]
    config = model.config.get_text_config()
    sequences = _probe_sequences(head.vocabulary_size)
    positions = [np.arange(_PROBE_LENGTH)] * len(sequences)
    with _narrow_window(config):
        references = _stock_logits(model, sequences, head.vocabulary_size)

        def matches(states: States) -> bool:
            logits = head.logits(states.select(states.rows))
            return any(_logit_error(logits, stock) < tolerance for stock in references)

        # The two sequences open alike, so a causal model gives both the same first logits.
        if _logit_error(references[0][0], references[0][_PROBE_LENGTH]) > tolerance:
            raise InputError(
                f"The tokens of '{model.name_or_path}' see later ones. Name a causal language model."
            )
        try:
            if (reason := _switch_to_tree(model)) is None:
                for way in _ways_through(model, fast_paths):
                    if matches(way.states(sequences, positions)):
                        return way
                    if way.mixing not in (None, MixAsRows):
                        fall_back("shared recurrent layers", "their logits differ from the stock model's")
                reason = "its logits on a tree differ from its own"
        except Exception as error:  # an architecture that does not fit can fail in any way
            reason = f"it does not run on a tree ({describe(error)})"
        # The fused stock kernel ignores soft-capping.
        fused = model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
        for implementation in ("sdpa", "eager") if fused else ("eager",):
            _set_attention(model, implementation)
            if matches(row_states(model, sequences, positions)):
                return reason
    # Eager attention gave the first reference, so only the head can differ from it.
    raise InputError(
        f"The '{config.model_type}' architecture transforms its logits in a way that "
        "rlhf does not know, so it would train wrongly. Choose another model."
    )


def _stock_logits(model: PreTrainedModel, sequences: list[Tokens], vocabulary_size: int) -> list[Tensor]:
    """The model's own logits with eager attention, and in bf16 also with that attention computed in fp32.

    Eager attention rounds its scores to bf16, and fused kernels do not. Where the scores are in the
    thousands, as in Qwen2-7B, the two give quite different logits. Either one is the model's own.
    """

    def logits() -> Tensor:
        rows = model(input_ids=padded_rows(sequences, model.device), use_cache=False).logits
        return rows.flatten(0, 1)[:, :vocabulary_size].float()

    references = [logits()]
    if model.dtype != torch.float32 and model._can_set_attn_implementation():
        with suppress(Exception):  # an architecture may have no eager function, or one that needs bf16
            _set_attention(model, _UNROUNDED_NAME)
            references.append(logits())
        _set_attention(model, "eager")
    return references


def _unrounded_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any
) -> tuple[Tensor, None]:
    """The architecture's own eager attention in fp32. Unlike sdpa, it keeps soft caps and sinks."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    output, _ = eager(module, query.float(), key.float(), value.float(), *others, **options)
    return output.to(query.dtype), None


AttentionInterface.register(_UNROUNDED_NAME, _unrounded_attention)
AttentionMaskInterface.register(_UNROUNDED_NAME, eager_mask)


def tree_obstacle(model: PreTrainedModel) -> str | None:
    """Why the model cannot run on a tree, as far as its modules show. It needs no weights."""
    kinds = layer_kinds(model.config.get_text_config())
    if others := set(kinds) - {*TREE_KINDS}:
        return f"it has {' and '.join(sorted(others))} layers"
    if not set(kinds) & {*ATTENTION_KINDS}:
        return "it has no attention layers"
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if len(find_mixers(model)) != sum(kind in RECURRENT_KINDS for kind in kinds):
        return "its recurrent layers are of an unknown kind"
    return None


def _switch_to_tree(model: PreTrainedModel) -> str | None:
    if obstacle := tree_obstacle(model):
        return obstacle
    _set_attention(model, ATTENTION_NAME)
    take_over_mixers(model)
    kinds = layer_kinds(model.config.get_text_config())
    attending = [index for index, kind in enumerate(kinds) if kind in ATTENTION_KINDS]
    if [layer.index for layer, *_ in attention_calls(model)] != attending:
        return "not every layer is one attention layer"
    return None


def _ways_through(model: PreTrainedModel, fast_paths: bool) -> Iterator[TreePass]:
    """The fastest first."""
    mixers = find_mixers(model)
    if mixers and fast_paths and all(map(is_gated_delta, mixers)):
        scan = choose_scan(mixers[0], torch.empty(0, dtype=model.dtype, device=model.device))
        yield TreePass(model, mixing=partial(MixBySegments, scan=scan))
    yield TreePass(model, mixing=MixAsRows if mixers else None)


def _set_attention(model: PreTrainedModel, name: str) -> None:
    """A vision tower keeps its own."""
    model.set_attn_implementation({"text_config": name} if has_tower(model.config) else name)


def _probe_sequences(vocabulary_size: int) -> list[Tokens]:
    """Two branches of one tree, and a second tree."""
    sequences = np.random.default_rng(0).integers(vocabulary_size, size=(3, _PROBE_LENGTH), dtype=np.int32)
    sequences[1, :3] = sequences[0, :3]
    return list(sequences)


@contextmanager
def _narrow_window(config: PreTrainedConfig) -> Iterator[None]:
    """Real windows are longer than the probe, which would then not show which layers have one."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = min(window, _PROBE_WINDOW)
    try:
        yield
    finally:
        if window:
            config.sliding_window = window


def _logit_error(actual: Tensor, expected: Tensor) -> float:
    # A shift of all of a row's logits changes no probability.
    actual, expected = (logits - logits.mean(-1, keepdim=True) for logits in (actual, expected))
    return relative_error(actual, expected)
