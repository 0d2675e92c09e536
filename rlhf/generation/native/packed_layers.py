"""Faster decoding on a CPU: layers with one input run as one product, on a copy with the adapters merged.

The copy is rebuilt from the untouched base, so nothing drifts. It is for fp32 only, because a merge in
bf16 rounds small updates away.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.models.kernels.elementwise import gated
from rlhf.models.kernels.linear_layers import LinearLayer
from rlhf.models.kernels.products import matmul, pack
from rlhf.models.transfer import packing


class PackedLinears:
    """A copy of linear layers with the adapter merged, for decoding on a CPU."""

    def __init__(self, layers: list[LinearLayer]) -> None:
        self._layers, self._widths = layers, [len(layer.weight) for layer in layers]
        self._scratch: Tensor | None = None
        self._repack()

    def __call__(self, inputs: Tensor, gate: Tensor | None = None) -> Sequence[Tensor]:
        outputs = matmul(inputs if gate is None else gated(inputs, gate), self._weight, self._bias)
        return outputs.split_with_sizes(self._widths, dim=1)

    def refresh(self) -> None:
        """Call it whenever weights have changed."""
        if any(weight.requires_grad for layer in self._layers for weight in layer.module.parameters()):
            self._repack()

    @torch.no_grad()
    def _repack(self) -> None:
        first, *others = self._layers
        merged = self._merged() if others or first.adapter() else first.weight.detach()
        self._weight: Tensor = pack(merged)
        # Where the copy needs no other layout, the next merge writes over it: fresh memory is slow.
        self._scratch = merged if self._weight is merged else None
        biases: list[Tensor] = [layer.base.bias for layer in self._layers]
        self._bias = None if biases[0] is None else torch.cat(biases)

    def _merged(self) -> Tensor:
        first = self._layers[0].weight
        merged = (
            first.new_empty(sum(self._widths), first.shape[1]) if self._scratch is None else self._scratch
        )
        for layer, rows in zip(self._layers, merged.split(self._widths), strict=True):
            packing.copy(layer.weight, rows)
            if adapter := layer.adapter():
                rows.addmm_(adapter.up, adapter.down, alpha=adapter.scale)
        return merged
