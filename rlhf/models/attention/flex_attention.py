"""Attention over a token tree as one FlexAttention kernel, for GPUs.

The kernel skips tiles in which no query sees a key, and tests the mask only in those that are mixed.
For a tree without branches these are the tiles of plain packing.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from transformers import PreTrainedModel

from rlhf.device import to_device
from rlhf.models.attention.decoder import attention_calls, distinct_kinds
from rlhf.models.attention.interface import Attend, AttentionLayer
from rlhf.models.attention.tree import Indices, TokenTree, build_tree, pad_tree
from rlhf.models.attention.tree_attention import TreeAttention
from rlhf.models.compiled import compile_whole
from rlhf.models.fast_paths import agrees, noise, with_gradients

TILE = 128
_FEWEST_TILES = 2  # the compiler would treat one as a case of its own


class FlexTreeAttention:
    """Tree attention on a GPU. The model runs on `tree`, which is padded to whole tiles for all layers."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self.tree = pad_tree(tree, max(len(tree.end) + -len(tree.end) % TILE, _FEWEST_TILES * TILE))
        self._depth, self._end, self._device = self.tree.depth, self.tree.end, device
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = self._mask(layer.window)
        parts = [part.contiguous() for part in (query, key, value)]
        if torch.is_grad_enabled():  # or the first layers, with fewer gradients, would be compiled anew
            parts = [part.requires_grad_() for part in parts]
        kernel: Any = compile_whole(flex_attention, dynamic=True) if query.is_cuda else flex_attention
        result = kernel(
            *(part.transpose(0, 1)[None] for part in parts),
            score_mod=None if layer.softcap is None else _soft_cap(layer.softcap),
            block_mask=self._masks[layer.window],
            scale=layer.scale,
            enable_gqa=True,
            kernel_options={"IS_DIVISIBLE": True},  # whole tiles need no bounds checks, and spill far less
            return_aux=None if sinks is None else AuxRequest(lse=True),
        )
        if sinks is not None:  # a sink takes its share of the probability, and adds nothing
            output, extras = result
            result = (output * torch.sigmoid(extras.lse - sinks.float()[:, None])[..., None]).to(query.dtype)
        return result.squeeze(0).transpose(0, 1)

    def _mask(self, window: int | None) -> BlockMask:
        reach = window or len(self._end)
        # As a tensor, so that one kernel serves every window.
        end, depth, too_deep = (
            to_device(each, self._device, torch.int32)
            for each in (self._end, self._depth, self._depth + reach)
        )

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key]) & (depth[query] < too_deep[key])

        some, every = tiles(self._depth, self._end, reach)
        lists = *self._as_lists(some & ~every), *self._as_lists(every)
        return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=TILE, mask_mod=sees)

    def _as_lists(self, chosen: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        """For each row of tiles, how many are chosen, and their columns first."""
        as_tensor = partial(to_device, dtype=torch.int32, device=self._device)
        return as_tensor(chosen.sum(1))[None, None], as_tensor(np.argsort(~chosen, kind="stable"))[None, None]


def tiles(depth: Indices, end: Indices, window: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """[query tiles, key tiles]: where some pair may be seen, and where every pair is."""
    depth, end = depth.reshape(-1, TILE), end.reshape(-1, TILE)
    starts = np.arange(len(end)) * TILE
    first, shallowest, deepest = starts[:, None], depth.min(1), depth.max(1)
    some = (starts <= first) & (first < end.max(1)) & (shallowest[:, None] - deepest < window)
    every = (starts < first) & (first + TILE <= end.min(1)) & (deepest[:, None] - shallowest < window)
    return some, every


def flex_is_exact(model: PreTrainedModel) -> bool:
    """Tries each kind of layer that the model has, forwards and backwards. This compiles the kernels."""
    kinds = distinct_kinds(attention_calls(model))
    trunk = np.arange(3 * TILE, dtype=np.int32)
    branches = build_tree([trunk, np.append(trunk[: TILE + 9], trunk[:TILE]), trunk[1:40]])
    tree = (flex := FlexTreeAttention(branches, model.device)).tree

    def probe(attend: Attend) -> list[Tensor]:
        found = []
        for layer, parts, sinks in kinds:
            inputs = [noise(each, len(tree.end), *each.shape[1:], seed=2 + n) for n, each in enumerate(parts)]
            found += with_gradients(partial(attend, layer, sinks=sinks), *inputs)
        return found

    plain = TreeAttention(tree, model.device)
    return agrees("FlexAttention", partial(probe, flex), partial(probe, plain), model.dtype)


@cache
def _soft_cap(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: torch.tanh(score / cap) * cap
