"""Attention for one forward pass of the engine on a GPU. It reads the KV cache in place, through slots.

The queries are cut into tiles: runs of consecutive tokens of one sample. Decoding has a tile for each sample.
"""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.device import to_device
from rlhf.generation.native.cached_attention import CachedAttention
from rlhf.generation.native.scheduler import Span
from rlhf.generation.native.slot_store import AddressedStore
from rlhf.models.attention.decoder import attention_calls, distinct_kinds
from rlhf.models.attention.interface import AttentionLayer
from rlhf.models.attention.tree import Indices
from rlhf.models.compiled import compiled_on_gpu
from rlhf.models.fast_paths import agrees, noise

TILE_TOKENS = 64
_NO_WINDOW = 2**30
_ENOUGH_PROGRAMS, _MAX_SPLITS = 512, 8  # a few for each of a GPU's multiprocessors


def tile(first_token: ArrayLike, count: ArrayLike, first_depth: ArrayLike, path: ArrayLike) -> Indices:
    """The fields of tiles, stacked in the kernel's order. `path` is an address from `upload_paths`."""
    return np.stack(np.broadcast_arrays(first_token, count, first_depth, path), axis=-2, dtype=np.int64)


def upload_paths(paths: list[Indices], device: torch.device) -> tuple[Tensor, Indices]:
    """One tensor of all their slots, which must be held until its kernels are queued, and their addresses."""
    slots = to_device(np.concatenate(paths), device, torch.int32)
    return slots, slots.data_ptr() + slots.element_size() * np.cumsum([0, *map(len, paths[:-1])])


@dataclass(frozen=True)
class KernelAttention:
    """Writes a layer's new keys and values to their slots, and attends to each token's path."""

    store: AddressedStore
    slots: Tensor  # [tokens]
    tiles: Tensor  # [4, tiles]
    tile_tokens: int  # the most in one
    paths: Tensor | None = None  # held for the tiles that point into it

    @classmethod
    def of_spans(cls, spans: list[Span], store: AddressedStore, device: torch.device) -> "KernelAttention":
        """Builds the attention for one pass over these spans."""
        paths, addresses = upload_paths([span.path for span in spans], device)
        tiles, first = [], 0
        for span, address in zip(spans, addresses, strict=True):
            offsets = np.arange(0, count := len(span.token_ids), TILE_TOKENS)
            counts = np.minimum(count - offsets, TILE_TOKENS)
            tiles.append(tile(first + offsets, counts, span.depth[offsets], address))
            first += count
        slots = to_device(np.concatenate([span.slots for span in spans]), device)
        return cls(store, slots, to_device(np.hstack(tiles), device), TILE_TOKENS, paths)

    def __call__(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        from rlhf.generation.native import kernels  # Triton comes only with torch's GPU builds

        key, value = key.to(query.dtype), value.to(query.dtype)
        cache, rows = self.store.addresses(layer.index, key, value), [_as_rows(key), _as_rows(value)]
        widths, strides = [each.shape[1] for each in rows], [each.stride(0) for each in rows]
        grid = len(query), math.ceil(max(widths) / 1024)
        kernels.write_cache[grid](*rows, self.slots, cache, *strides, *widths)

        tiles, (_, kv_heads, value_dim) = self.tiles.shape[1], value.shape
        settings = launch_settings(query, value, self.tile_tokens)
        splits, log_sums = settings["SPLITS"], None
        if splits > 1:
            log_sums = query.new_empty(*query.shape[:2], splits, dtype=torch.float32)
        output = (query if log_sums is None else log_sums).new_empty(*query.shape[:2], splits, value_dim)
        row_blocks = math.ceil(self.tile_tokens * settings["GROUP"] / settings["BLOCK_ROWS"])
        kernels.attend_to_cache[tiles, kv_heads * row_blocks, splits](
            *(query.contiguous(), output, log_sums, sinks, cache, self.tiles),
            *(layer.window or _NO_WINDOW, layer.scale, layer.softcap),
            **settings,
        )
        return output[:, :, 0] if log_sums is None else _join_splits(output, log_sums, query.dtype)


def launch_settings(query: Tensor, value: Tensor, tile_tokens: int) -> dict[str, Any]:
    """The attention kernel's constants. Its blocks are the largest that spill no registers."""
    (tokens, heads, key_dim), (_, kv_heads, value_dim) = query.shape, value.shape
    padded = [max(16, 1 << (dim - 1).bit_length()) for dim in (key_dim, value_dim)]
    is_decoding, is_wide, is_fp32 = tile_tokens == 1, max(padded) > 128, query.dtype == torch.float32
    # Few samples would leave most of the GPU idle, so each one's keys are split over several programs.
    wanted = min(_ENOUGH_PROGRAMS // (tokens * kv_heads), _MAX_SPLITS) if is_decoding else 1
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "PADDED_KEY_DIM": padded[0],
        "PADDED_VALUE_DIM": padded[1],
        "BLOCK_ROWS": 16 if is_decoding or is_fp32 else 32 if is_wide else 64,
        "BLOCK_KEYS": 16 if is_fp32 else 32 if max(padded) > (128 if is_decoding else 64) else 64,
        "SPLITS": 1 << max(wanted.bit_length() - 1, 0),
        "num_warps": 8 if is_wide or is_fp32 else 4,
        "maxnreg": 255,  # or the assembler may spill, to fit more programs on a multiprocessor
        "num_stages": 2 if is_wide or is_fp32 else 3,
    }


def kernel_is_exact(model: PreTrainedModel) -> bool:
    """Tries a prompt and then a decoding step, on each kind of layer that the model has."""
    path, device = np.random.default_rng(0).permutation(TILE_TOKENS + 9), model.device
    prompt, step = [Span(path[:-1], [0] * (len(path) - 1))], [Span(path, [0])]
    kinds = distinct_kinds(attention_calls(model))

    def probe(uses_kernel: bool) -> list[Tensor]:
        found = []
        for layer, parts, sinks in kinds:
            layer = replace(layer, index=0, window=layer.window and min(layer.window, TILE_TOKENS // 2))
            store = AddressedStore(len(path), 1, device)
            for spans, tile_tokens in ((prompt, TILE_TOKENS), (step, 1)):
                count = len(spans[0].token_ids)
                query, key, value = (noise(p, count, *p.shape[1:], seed=n) for n, p in enumerate(parts))
                attend = (
                    replace(KernelAttention.of_spans(spans, store, device), tile_tokens=tile_tokens)
                    if uses_kernel
                    else CachedAttention(spans, store, device, sparse=False)
                )
                found.append(attend(layer, query, key, value, sinks))
        return found

    return agrees("the attention kernel", partial(probe, True), partial(probe, False), model.dtype)


@compiled_on_gpu
def _join_splits(outputs: Tensor, log_sums: Tensor, dtype: torch.dtype) -> Tensor:
    """outputs: [tokens, heads, splits, dim]. The sums are written out, so that they make one kernel."""
    logs = log_sums[..., None].unbind(2)
    highest = reduce(torch.maximum, logs)
    weights = [(each - highest).exp() for each in logs]
    parts = [weight * output for weight, output in zip(weights, outputs.unbind(2), strict=True)]
    return (reduce(torch.add, parts) / reduce(torch.add, weights)).to(dtype)


def _as_rows(heads: Tensor) -> Tensor:
    """[tokens, heads * dim]. Rows may lie apart, as they do in the output of a joined product."""
    rows = heads.flatten(1)
    return rows if rows.stride(1) == 1 else rows.contiguous()
