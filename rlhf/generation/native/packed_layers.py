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
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        self._repack()

    def __call__(self, inputs: Tensor, gate: Tensor | None = None) -> Sequence[Tensor]:
        weight = self._repack() if self._weight is None else self._weight
        outputs = matmul(inputs if gate is None else gated(inputs, gate), weight, self._bias)
        return outputs.split_with_sizes(self._widths, dim=1)

    def refresh(self) -> None:
        """Call it whenever weights have changed."""
        self.release()
        if self._weight is None:
            self._repack()

    def release(self) -> None:
        """Frees a copy that the next update will outdate. It is made again if it is needed before then."""
        if any(weight.requires_grad for layer in self._layers for weight in layer.module.parameters()):
            self._weight = None

    @torch.no_grad()
    def _repack(self) -> Tensor:
        first, *others = self._layers
        self._weight = pack(self._merged() if others or first.adapter() else first.weight.detach())
        biases: list[Tensor] = [layer.base.bias for layer in self._layers]
        self._bias = None if biases[0] is None else torch.cat(biases)
        return self._weight

    def _merged(self) -> Tensor:
        first = self._layers[0].weight
        merged = first.new_empty(sum(self._widths), first.shape[1])
        for layer, rows in zip(self._layers, merged.split(self._widths), strict=True):
            packing.copy(layer.weight, rows)
            if adapter := layer.adapter():
                rows.addmm_(adapter.up, adapter.down, alpha=adapter.scale)
        return merged
