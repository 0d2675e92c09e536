"""Faster decoding on a GPU: layers with one input and their adapters run as two products.

The layers' weights are moved into one matrix, of which they become views, so nothing is held twice. Its last
rows are the adapters' down matrices. Adapters are scaled and cast once for each version, and never merged,
because a merge in bf16 rounds small updates away.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from rlhf.models.elementwise import gated
from rlhf.models.linear_layers import LinearLayer
from rlhf.models.products import ALIGNMENT


class JoinedLinears:
    """Its tensors never move, so a CUDA graph that has recorded it sees every later version."""

    @torch.no_grad()
    def __init__(self, layers: list[LinearLayer]) -> None:
        self._layers, self._widths = layers, [len(layer.weight) for layer in layers]
        self._ranks = [len(adapter.down) if (adapter := layer.adapter()) else 0 for layer in layers]
        self._weight, width, rank = layers[0].weight.detach(), sum(self._widths), sum(self._ranks)
        rank += -rank % ALIGNMENT
        if layers[1:] or rank:
            self._weight = self._weight.new_zeros(width + rank, self._weight.shape[1])
            for layer, rows in zip(layers, self._weight[:width].split(self._widths), strict=True):
                layer.move_weight(rows)
        self._up = self._weight.new_zeros(width, rank)  # block-diagonal
        has_bias = any(layer.base.bias is not None for layer in layers)
        self._bias = self._weight.new_zeros(width + rank) if has_bias else None
        self.refresh()

    def __call__(self, inputs: Tensor, gate: Tensor | None = None) -> Sequence[Tensor]:
        joined = linear(inputs if gate is None else gated(inputs, gate), self._weight, self._bias)
        outputs, low_rank = joined.split_with_sizes(self._up.shape, dim=1)
        if any(self._ranks):
            outputs.addmm_(low_rank, self._up.T)
        return outputs.split_with_sizes(self._widths, dim=1)

    @torch.no_grad()
    def refresh(self) -> None:
        """Call it whenever weights have changed."""
        downs, row, column = self._weight[len(self._up) :], 0, 0
        for layer, width, rank in zip(self._layers, self._widths, self._ranks, strict=True):
            rows, columns = slice(row, row := row + width), slice(column, column := column + rank)
            if self._bias is not None and layer.base.bias is not None:
                self._bias[rows].copy_(layer.base.bias)
            if adapter := layer.adapter():
                downs[columns].copy_(adapter.down * adapter.scale)
                self._up[rows, columns].copy_(adapter.up)
