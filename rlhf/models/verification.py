"""Compares our head and the token tree with the stock model's own logits, at start-up."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import eager_mask

from rlhf.episode import Tokens
from rlhf.errors import InputError, describe
from rlhf.models.attention.decoder import States, attention_calls, padded_rows, row_states, tree_states
from rlhf.models.attention.interface import ATTENTION_NAME
from rlhf.models.fast_paths import relative_error
from rlhf.models.head import LanguageHead

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_PROBE_LENGTH, _PROBE_WINDOW = 10, 4
_UNROUNDED_NAME = "rlhf_unrounded"


@torch.no_grad()
def choose_attention(model: PreTrainedModel, head: LanguageHead, rough: bool) -> str | None:
    """Switches an eager model to tree attention if that is exact for it. Otherwise returns why not.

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
            reason = _switch_to_tree(model, config)
            if reason is None and not matches(tree_states(model, sequences, positions)):
                reason = "its logits on a tree differ from its own"
        except Exception as error:  # an architecture that does not fit can fail in any way
            reason = f"it does not run on a tree ({describe(error)})"
        if reason is None:
            return None
        # The fused stock kernel ignores soft-capping.
        fused = model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
        for implementation in ("sdpa", "eager") if fused else ("eager",):
            model.set_attn_implementation(implementation)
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
            model.set_attn_implementation(_UNROUNDED_NAME)
            references.append(logits())
        model.set_attn_implementation("eager")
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


def _switch_to_tree(model: PreTrainedModel, config: PreTrainedConfig) -> str | None:
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    model.set_attn_implementation(ATTENTION_NAME)
    if [layer.index for layer, *_ in attention_calls(model)] != list(range(config.num_hidden_layers)):
        return "not every layer is one attention layer"
    return None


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
