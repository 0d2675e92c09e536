"""Attention for one forward pass of the engine: store the new keys and values, then read through slots."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlhf.device import to_device
from rlhf.generation.native.scheduler import Span
from rlhf.generation.native.slot_store import SlotStore
from rlhf.generation.native.sparse_attention import SparseAttention
from rlhf.models.attention.blocks import Block, BlockBatch, attend_in_batches, in_batches
from rlhf.models.attention.interface import AttentionLayer
from rlhf.models.attention.tree import Indices

# A block attends to the union of its spans' slots, which reads a prefix that they share once.
# The price is arithmetic on the pairs that are masked, so a block holds few spans.
BLOCK_SPANS = {"cpu": 8, "cuda": 64}
BLOCK_QUERIES = 256
SPARSE_PAIR_COST = 1.7  # of one query and one key, against a pair in a block


class CachedAttention:
    """Attention of one forward pass over the KV cache, in plain torch."""

    def __init__(self, spans: list[Span], store: SlotStore, device: torch.device, sparse: bool) -> None:
        """`sparse` allows the route that reads keys where they lie."""
        self._store = store
        self._slots = to_device(np.concatenate([span.slots for span in spans]), device)
        self._blocks = [_Block(block, device) for block in _group(spans, BLOCK_SPANS[device.type])]
        self._batches: dict[int | None, list[BlockBatch]] = {}
        self._sparse = SparseAttention(spans) if sparse and self._shares_little(spans) else None

    def __call__(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        keys, values = self._store.write_layer(layer.index, self._slots, key, value)
        if self._sparse is not None and layer.softcap is None and sinks is None:
            return self._sparse(layer, query, keys, values)
        if layer.window not in self._batches:  # layers with one window share them
            blocks = (block.visible(layer.window) for block in self._blocks)
            self._batches[layer.window] = list(in_batches(blocks, query.dtype))
        return attend_in_batches(self._batches[layer.window], layer, query, keys, values, sinks)

    def _shares_little(self, spans: list[Span]) -> bool:
        if len(self._slots) > len(spans):
            return False
        sparse_pairs = len(spans) * max(len(span.path) for span in spans)
        return SPARSE_PAIR_COST * sparse_pairs < sum(block.pairs() for block in self._blocks)


class _Block:
    def __init__(self, spans: list[Span], device: torch.device) -> None:
        self._spans, self._device = spans, device
        self.size = sum(len(span.token_ids) for span in spans)

    def pairs(self) -> int:
        return self.size * len(_union([span.path for span in self._spans]))

    def visible(self, window: int | None) -> Block:
        window = window or max(len(span.path) for span in self._spans)
        reaches = [span.path[-(len(span.token_ids) + window - 1) :] for span in self._spans]
        slots = _union(reaches)
        mask = np.zeros((self.size, len(slots)), dtype=np.bool_)
        row = 0
        for span, reach in zip(self._spans, reaches, strict=True):
            count = len(span.token_ids)
            distance = np.arange(len(reach) - count, len(reach))[:, None] - np.arange(len(reach))
            mask[row : row + count, np.searchsorted(slots, reach)] = (distance >= 0) & (distance < window)
            row += count
        return to_device(slots, self._device), to_device(mask, self._device)


def _union(paths: list[Indices]) -> Indices:
    """In order. `np.unique` is much slower on the paths of long episodes."""
    slots = np.concatenate(paths)
    present = np.zeros(slots.max() + 1, np.bool_)
    present[slots] = True
    return np.flatnonzero(present)


def _group(spans: list[Span], max_spans: int) -> Iterator[list[Span]]:
    """Consecutive spans, so that the queries stay in order. Long spans are cut into pieces."""
    block: list[Span] = []
    for span in spans:
        for start in range(0, len(span.token_ids), BLOCK_QUERIES):
            token_ids = span.token_ids[start : start + BLOCK_QUERIES]
            queries = sum(len(other.token_ids) for other in block)
            if len(block) == max_spans or queries + len(token_ids) > BLOCK_QUERIES:
                yield block
                block = []
            later = len(span.token_ids) - start - len(token_ids)
            block.append(Span(span.path[: len(span.path) - later], token_ids))
    yield block
