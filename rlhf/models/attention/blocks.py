"""Attention of blocks of consecutive queries, each to the few keys that it may see.

Blocks of a like shape are padded into a batch, since one call for many keeps all cores busy.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from rlhf.models.attention.interface import AttentionLayer

Block = tuple[Tensor, Tensor]  # the indices of its keys, and a mask [queries, keys] that is True to see

_MAX_KEYS = 8192  # gathered at once, unless one block has more
_MAX_PADDED_PAIRS = 2**15  # about what another call costs
_FEW_QUERIES = 16


@dataclass(frozen=True)
class BlockBatch:
    """Blocks of queries that one attention call computes together."""

    keys: Tensor  # [blocks, width]
    bias: Tensor  # [blocks, queries, width]

    @property
    def size(self) -> int:
        return self.bias.shape[0] * self.bias.shape[1]

    def gather(self, rows: Tensor) -> Tensor:
        """From all keys or values to [blocks * width, kv_heads, dim]."""
        return rows.flatten(1).index_select(0, self.keys.flatten()).view(-1, *rows.shape[1:])

    def attend(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """query: [size, heads, dim]. The key and the value are gathered."""
        query, key, value = (x.view(self.keys.shape[0], -1, *x.shape[1:]) for x in (query, key, value))
        return attend_blocks(layer, query, key, value, sinks, self.bias).flatten(0, 1)


def in_batches(blocks: Iterable[Block], dtype: torch.dtype) -> Iterator[BlockBatch]:
    """Pads consecutive blocks into batches, as long as the padding stays small."""
    members: list[Block] = []
    for keys, mask in blocks:
        widths = [len(each) for each, _ in members] + [len(keys)]
        padded = len(widths) * max(widths)
        fits = padded <= _MAX_KEYS and (padded - sum(widths)) * len(mask) <= _MAX_PADDED_PAIRS
        if members and not (fits and len(mask) == len(members[0][1])):
            yield _stack(members, dtype)
            members = []
        members.append((keys, mask))
    yield _stack(members, dtype)


def attend_in_batches(
    batches: list[BlockBatch],
    layer: AttentionLayer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    """Shapes as in `Attend`, but keys may outnumber queries."""
    queries = query.split([batch.size for batch in batches]) if batches[1:] else [query]
    outputs = [
        batch.attend(layer, own, batch.gather(key), batch.gather(value), sinks)
        for batch, own in zip(batches, queries, strict=True)
    ]
    return torch.cat(outputs) if outputs[1:] else outputs[0]


def attend_blocks(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, bias: Tensor
) -> Tensor:
    """query: [blocks, queries, heads, dim]; key, value: [blocks, width, kv_heads, dim]; bias as above."""
    count, kv_heads, is_plain = query.shape[1], key.shape[2], layer.softcap is None and sinks is None
    query, key, value, bias = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), bias[:, None]
    if is_plain and query.is_cpu and count > _FEW_QUERIES:
        return scaled_dot_product_attention(
            query, key, value, bias, scale=layer.scale, enable_gqa=True
        ).transpose(1, 2)
    # The query heads that share a key-value head stand in as more of its queries, so it is read once.
    sharing = query.shape[1] // kv_heads
    query, bias = query.reshape(query.shape[0], kv_heads, sharing * count, -1), bias.repeat(1, 1, sharing, 1)
    if is_plain:
        output = scaled_dot_product_attention(query, key, value, bias, scale=layer.scale)
    else:
        scores = (query @ key.mT).float() * layer.scale
        if layer.softcap is not None:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        scores = scores + bias
        if sinks is not None:
            sink_scores = sinks.float().repeat_interleave(count).view(kv_heads, -1, 1)
            scores = torch.cat([scores, sink_scores.expand(*scores.shape[:-1], 1)], dim=-1)
        output = scores.softmax(-1)[..., : key.shape[-2]].to(value.dtype) @ value
    return output.reshape(output.shape[0], kv_heads * sharing, count, -1).transpose(1, 2)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where the mask is True, and elsewhere minus infinity."""
    return torch.full_like(mask, -torch.inf, dtype=dtype).masked_fill_(mask, 0)


def _stack(blocks: list[Block], dtype: torch.dtype) -> BlockBatch:
    """The padding repeats a key that exists, since even a masked one must be finite."""
    width = max(len(keys) for keys, _ in blocks)
    keys = [torch.cat([keys, keys[:1].expand(width - len(keys))]) for keys, _ in blocks]
    masks = [pad(mask, (0, width - mask.shape[1])) for _, mask in blocks]
    return BlockBatch(torch.stack(keys), as_bias(torch.stack(masks), dtype))
