"""Attention for one new token of each sample, on a CPU, which reads keys and values where they lie.

Gathering them first takes longer than the arithmetic. Here the scores are a sparse product of the queries
with the whole cache, and the output is a weighted bag of its rows.
"""

import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rlhf.generation.native.scheduler import Span, padded_paths
from rlhf.models.attention.blocks import as_bias, attend_blocks
from rlhf.models.attention.interface import AttentionLayer
from rlhf.models.fast_paths import agrees, noise


class SparseAttention:
    """Attention on a CPU that reads keys and values where they lie in the KV cache."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans = spans
        self._patterns: dict[tuple[int | None, int, int], Tensor] = {}

    def __call__(self, layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """query: [spans, heads, dim]; keys, values: [slots, kv_heads, dim]."""
        kind = layer.window, query.shape[1], keys.shape[1]
        if kind not in self._patterns:
            self._patterns[kind] = self._pattern(*kind, len(keys))
        pattern, rows = self._patterns[kind], query.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(pattern, rows, keys.flatten(0, 1).T, alpha=layer.scale)
        weights = scores.values().view(rows.shape[0], -1).softmax(-1)
        bags = pattern.col_indices().view_as(weights)
        output = embedding_bag(bags, values.flatten(0, 1), mode="sum", per_sample_weights=weights)
        return output.view(*query.shape[:2], -1)

    def _pattern(self, window: int | None, heads: int, kv_heads: int, slots: int) -> Tensor:
        """A row for each query head and a column for each key head. Its entries are the bias."""
        paths = [span.path[-(window or 0) :] for span in self._spans]
        padded, mask = map(torch.from_numpy, padded_paths(paths, max(map(len, paths))))
        columns = padded[:, None] * kv_heads + (torch.arange(heads) // (heads // kv_heads))[:, None]
        bias = as_bias(mask, torch.float32)[:, None].expand_as(columns)
        starts = torch.arange(0, columns.numel() + 1, mask.shape[1])
        shape = (len(paths) * heads, slots * kv_heads)
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            return torch.sparse_csr_tensor(
                starts, columns.flatten(), bias.flatten(), shape, check_invariants=False
            )


@cache
def sparse_is_exact() -> bool:
    """Our patterns have columns out of order and repeated, which torch does not promise to take."""
    layer, paths = AttentionLayer(0, None, 0.5, None), [np.array([5, 0, 3]), np.array([5, 2])]
    query, keys, values = (
        noise(torch.ones(()), n, heads, 8, seed=seed)
        for seed, (n, heads) in enumerate([(2, 4), (6, 2), (6, 2)])
    )
    bias = as_bias(torch.from_numpy(np.stack([np.isin(np.arange(6), path) for path in paths])), query.dtype)
    return agrees(
        "sparse attention",
        lambda: [SparseAttention([Span(path, [0]) for path in paths])(layer, query, keys, values)],
        lambda: [attend_blocks(layer, query[None], keys[None], values[None], None, bias[None])[0]],
    )
