"""Differentiable attention over a token tree, one block of consecutive queries at a time.

A block sees its own tokens and the ancestors of its first token, so its mask is block by depth.
No block's mask or gathered keys outlive it: the backward pass makes them again. Memory is linear
in the tokens, however long the replies are and however little they share.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models.attention import AttentionLayer, attend_block
from rlhf.models.tree import TokenTree

# Small blocks waste less on masked pairs; a GPU needs large ones to stay busy.
BLOCK_QUERIES = {"cpu": 64, "cuda": 512}


class TreeAttention:
    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._depth, self._end = (
            torch.tensor(tree.depth, device=device),
            torch.tensor(tree.end, device=device),
        )
        self._keys_by_window: dict[int | None, list[tuple[slice, Tensor]]] = {}

    def __call__(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        return _BlockwiseAttention.apply(self, layer, query, key, value, sinks)

    def blocks(self, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields each block's queries, the indices of the keys that it may see, and its mask."""
        if window not in self._keys_by_window:
            self._keys_by_window[window] = list(self._find_keys(window))
        for queries, keys in self._keys_by_window[window]:
            own = keys[queries.start - queries.stop :, None]
            mask = (keys <= own) & (own < self._end[keys])
            if window is not None:
                mask &= self._depth[own] - self._depth[keys] < window
            yield queries, keys, mask

    def _find_keys(self, window: int | None) -> Iterator[tuple[slice, Tensor]]:
        depth, end, block = self._tree.depth, self._tree.end, BLOCK_QUERIES[self._device.type]
        for start in range(0, len(depth), block):
            stop = min(start + block, len(depth))
            ancestors = np.flatnonzero(end[:start] > start)
            if window is not None:
                ancestors = ancestors[depth[ancestors] > depth[start:stop].min() - window]
            keys = np.concatenate([ancestors, np.arange(start, stop)])
            yield slice(start, stop), torch.tensor(keys, device=self._device)


class _BlockwiseAttention(torch.autograd.Function):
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
        for queries, keys, mask in tree.blocks(layer.window):
            output[queries] = attend_block(layer, query[queries], key[keys], value[keys], sinks, mask)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        # A prompt's keys collect gradient from many blocks, which bf16 would round away.
        key_grad, value_grad = (part.new_zeros(part.shape, dtype=torch.float32) for part in (key, value))
        if sinks is not None:
            sinks = sinks.detach().float().requires_grad_()
        for queries, keys, mask in ctx.tree.blocks(ctx.layer.window):
            q, k, v = (part.detach().requires_grad_() for part in (query[queries], key[keys], value[keys]))
            with torch.enable_grad():
                attend_block(ctx.layer, q, k, v, sinks, mask).backward(output_grad[queries])
            query_grad[queries] = q.grad
            key_grad.index_add_(0, keys, k.grad.float())
            value_grad.index_add_(0, keys, v.grad.float())
        return None, None, query_grad, key_grad, value_grad, None if sinks is None else sinks.grad
