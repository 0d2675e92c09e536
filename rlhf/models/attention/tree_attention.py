"""Differentiable attention over a token tree, in blocks of consecutive queries.

A block sees its own tokens and the ancestors of its first token, so its mask is block by depth.
A shallow tree in fp32 keeps its masks and gathered keys for the backward pass; any other makes them again.
So memory is linear in the tokens, however long the replies are and however little they share.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.device import to_device
from rlhf.models.attention.blocks import Block, BlockBatch, attend_in_batches, in_batches
from rlhf.models.attention.interface import AttentionLayer
from rlhf.models.attention.tree import TokenTree

# Small blocks waste less on masked pairs; a GPU needs large ones to stay busy.
BLOCK_QUERIES = {"cpu": 64, "cuda": 512}
MAX_KEPT = 6  # gathered keys and values, in multiples of the queries' size


class TreeAttention:
    """Differentiable attention over a token tree, in plain torch."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self.tree, self._device = tree, device
        self._depth, self._end = (to_device(each, device) for each in (tree.depth, tree.end))
        self._keys_by_window: dict[int | None, list[tuple[int, Tensor]]] = {}
        self._kept: dict[int | None, list[BlockBatch]] = {}

    def __call__(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        gathered = sum(len(keys) for _, keys in self._keys(layer.window))
        is_deep = 2 * gathered * key.shape[1] > MAX_KEPT * len(query) * query.shape[1]
        if is_deep or query.dtype != torch.float32:
            return _Recomputed.apply(self, layer, query, key, value, sinks)
        if layer.window not in self._kept:
            self._kept[layer.window] = list(in_batches(self.blocks(layer.window), query.dtype))
        return attend_in_batches(self._kept[layer.window], layer, query, key, value, sinks)

    def blocks(self, window: int | None) -> Iterator[Block]:
        """Yields the keys and the mask for each block of queries."""
        for queries, keys in self._keys(window):
            own = keys[-queries:, None]
            mask = (keys <= own) & (own < self._end[keys])
            if window is not None:
                mask &= self._depth[own] - self._depth[keys] < window
            yield keys, mask

    def batches(self, window: int | None, dtype: torch.dtype) -> Iterator[tuple[slice, BlockBatch]]:
        """Each with the place of its queries."""
        stop = 0
        for batch in in_batches(self.blocks(window), dtype):
            yield slice(stop, stop := stop + batch.size), batch

    def _keys(self, window: int | None) -> list[tuple[int, Tensor]]:
        """For each block, the number of its queries and the indices of its keys."""
        if window not in self._keys_by_window:
            self._keys_by_window[window] = list(self._find_keys(window))
        return self._keys_by_window[window]

    def _find_keys(self, window: int | None) -> Iterator[tuple[int, Tensor]]:
        depth, end, block = self.tree.depth, self.tree.end, BLOCK_QUERIES[self._device.type]
        for start in range(0, len(depth), block):
            stop = min(start + block, len(depth))
            ancestors = np.flatnonzero(end[:start] > start)
            if window is not None:
                ancestors = ancestors[depth[ancestors] > depth[start:stop].min() - window]
            keys = np.concatenate([ancestors, np.arange(start, stop)])
            yield stop - start, to_device(keys, self._device)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tree: TreeAttention,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        ctx.tree, ctx.layer = tree, layer
        ctx.save_for_backward(query, key, value, sinks)
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        for queries, batch in tree.batches(layer.window, query.dtype):
            output[queries] = attend_in_batches([batch], layer, query[queries], key, value, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        # A prompt's keys collect gradient from many blocks, which bf16 would round away.
        key_grad, value_grad = (part.new_zeros(part.shape, dtype=torch.float32) for part in (key, value))
        if sinks is not None:
            sinks = sinks.detach().float().requires_grad_()
        for queries, batch in ctx.tree.batches(ctx.layer.window, query.dtype):
            q, k, v = (
                part.detach().requires_grad_()
                for part in (query[queries], batch.gather(key), batch.gather(value))
            )
            with torch.enable_grad():
                batch.attend(ctx.layer, q, k, v, sinks).backward(output_grad[queries])
            query_grad[queries] = q.grad
            key_grad.index_add_(0, batch.keys.flatten(), k.grad.float())
            value_grad.index_add_(0, batch.keys.flatten(), v.grad.float())
        return None, None, query_grad, key_grad, value_grad, None if sinks is None else sinks.grad
