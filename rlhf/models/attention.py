"""The attention function that stock models call in place of their own.

A model passes unknown keyword arguments down to its attention function. So the caller of the model
hands it an `attend` object that knows which token sees which: a token tree in the learner, the
key-value cache in the native engine. Both work through small blocks of queries with `attend_block`.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig

from rlhf.models import small_attention

ATTENTION_NAME = "rlhf_tree"


@dataclass(frozen=True)
class AttentionLayer:
    index: int
    window: int | None  # measured in depth
    scale: float
    softcap: float | None


class Attend(Protocol):
    def __call__(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """query: [tokens, heads, dim]; key, value: [tokens, kv_heads, dim]; sinks: [heads].

        Returns [tokens, heads, dim].
        """


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """Read from the config, since some models pass their attention function no window."""
    window = getattr(config, "sliding_window", None) or None
    if layer_types := getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else None for kind in layer_types]
    return [window if getattr(config, "use_sliding_window", True) else None] * config.num_hidden_layers


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where the mask is True, and elsewhere minus infinity."""
    return torch.full_like(mask, -torch.inf, dtype=dtype).masked_fill_(mask, 0)


def attend_block(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, bias: Tensor
) -> Tensor:
    """Shapes as in `Attend`, but keys may outnumber queries. bias: [queries, keys]. No gradient."""
    if is_small(layer, key, sinks):
        return small_attention.forward(layer.scale, query, key, value, bias)
    return plain_block(layer, query, key, value, sinks, bias)


def is_small(layer: AttentionLayer, key: Tensor, sinks: Tensor | None) -> bool:
    return layer.softcap is None and sinks is None and small_attention.fits(key)


def plain_block(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, bias: Tensor
) -> Tensor:
    kv_heads = key.shape[1]
    # With key-value heads as the batch, the query heads that share one read it without a copy.
    query = query.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    key, value = (part.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for part in (key, value))
    if layer.softcap is None and sinks is None:
        output = scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=layer.scale)
    else:
        scores = (query @ key.mT).float() * layer.scale
        if layer.softcap is not None:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        scores = scores + bias
        if sinks is not None:
            sink_scores = sinks.float().view(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sink_scores], dim=-1)
        output = scores.softmax(-1)[..., : key.shape[-2]].to(value.dtype) @ value
    return output.permute(2, 0, 1, 3).flatten(1, 2)


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    windows: list[int | None],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query, key and value are [1, heads, tokens, dim]."""
    if attention_mask is not None:
        raise ValueError("the model builds an attention mask of its own")
    index: Any = module.layer_idx
    layer = AttentionLayer(index, windows[index], scaling or query.shape[-1] ** -0.5, softcap)
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(layer, query, key, value, s_aux)[None], None


AttentionInterface.register(ATTENTION_NAME, _attention_function)
