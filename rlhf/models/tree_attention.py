"""Differentiable attention over a token tree, one block of consecutive queries at a time.

A block sees its own tokens and the ancestors of its first token, so its mask is block by depth.
Only short trees keep their masks, and the backward pass gathers the keys again. So memory is linear
in the tokens, however long the replies are and however little they share.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models import small_attention
from rlhf.models.attention import AttentionLayer, as_bias, attend_block, is_small, plain_block
from rlhf.models.tree import TokenTree

# Small blocks waste less on masked pairs; a GPU needs large ones to stay busy.
BLOCK_QUERIES = {"cpu": 64, "cuda": 512}
_KEPT_MASK_VALUES = 2**22
Block = tuple[slice, Tensor, Tensor]


class TreeAttention:
    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._depth, self._end = (
            torch.tensor(tree.depth, device=device),
            torch.tensor(tree.end, device=device),
        )
        self._keys_by_window: dict[int | None, list[tuple[slice, Tensor]]] = {}
        self._kept: dict[int | None, list[Block]] = {}

    def __call__(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        return _BlockwiseAttention.apply(self, layer, query, key, value, sinks)

    def blocks(self, window: int | None, dtype: torch.dtype) -> Iterable[Block]:
        """Each block's queries, the indices of the keys that it may see, and its mask as a bias."""
        if window not in self._keys_by_window:
            found = self._keys_by_window[window] = list(self._find_keys(window))
            if (
                sum((queries.stop - queries.start) * len(keys) for queries, keys in found)
                <= _KEPT_MASK_VALUES
            ):
                self._kept[window] = list(self._make_blocks(window, dtype))
        return self._kept.get(window) or self._make_blocks(window, dtype)

    def _make_blocks(self, window: int | None, dtype: torch.dtype) -> Iterator[Block]:
        for queries, keys in self._keys_by_window[window]:
            own = keys[queries.start - queries.stop :, None]
            mask = (keys <= own) & (own < self._end[keys])
            if window is not None:
                mask &= self._depth[own] - self._depth[keys] < window
            yield queries, keys, as_bias(mask, dtype)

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
        for queries, keys, bias in tree.blocks(layer.window, query.dtype):
            seen = key.index_select(0, keys), value.index_select(0, keys)
            output[queries] = attend_block(layer, query[queries], *seen, sinks, bias)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        # A prompt's keys collect gradient from many blocks, which bf16 would round away.
        key_grad, value_grad = (part.new_zeros(part.shape, dtype=torch.float32) for part in (key, value))
        if sinks is not None:
            sinks = sinks.detach().float().requires_grad_()
        for queries, keys, bias in ctx.tree.blocks(ctx.layer.window, query.dtype):
            parts = query[queries], key.index_select(0, keys), value.index_select(0, keys)
            query_grad[queries], *seen = _block_gradients(
                ctx.layer, *parts, sinks, bias, output_grad[queries]
            )
            for total, grad in zip((key_grad, value_grad), seen, strict=True):
                # With whole rows it takes a faster route.
                total.flatten(1).index_add_(0, keys, grad.flatten(1).float())
        return None, None, query_grad, key_grad, value_grad, None if sinks is None else sinks.grad


def _block_gradients(
    layer: AttentionLayer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bias: Tensor,
    output_grad: Tensor,
) -> Any:
    """Those of the query, the key and the value. That of `sinks` adds up in its `grad`."""
    if is_small(layer, key, sinks):
        return small_attention.backward(layer.scale, query, key, value, bias, output_grad)
    query, key, value = (part.detach().requires_grad_() for part in (query, key, value))
    with torch.enable_grad():
        plain_block(layer, query, key, value, sinks, bias).backward(output_grad)
    return query.grad, key.grad, value.grad
