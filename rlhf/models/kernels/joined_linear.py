"""Fused linear layers on a GPU, where an adapter's products cost more in memory traffic than in arithmetic.

The weights are moved into one matrix, of which they become views, so nothing is held twice. The adapters
that are on are cast into its margins, and so one of their two products comes with the layers' own:

    W1  U1  0         W: a layer's weight, [out, in]
    W2  0   U2        U: its adapter's up matrix
    D1  0   0         D: its adapter's down matrix, times the scale
    D2  0   0

Adapters are never merged, because a merge in bf16 rounds small updates away.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from rlhf.models.kernels.elementwise import gated
from rlhf.models.kernels.fused_linear import FusedLinears, LowRank, low_rank_gradient
from rlhf.models.kernels.linear_layers import Adapter, LinearLayer
from rlhf.models.kernels.products import ALIGNMENT, sum_of_matmuls

_LOPSIDED = 2  # between layers of like widths, joining the narrow side would cost what it saves


class JoinedLinears(FusedLinears):
    """Linear layers with one input, held with their LoRA adapters in one matrix, for training and decoding.

    Its tensors never move, so a CUDA graph that has recorded `decode` sees every later version.
    """

    @torch.no_grad()
    def __init__(self, layers: list[LinearLayer]) -> None:
        super().__init__(layers)
        self._widths, first = [len(layer.weight) for layer in layers], layers[0].weight
        ranks = [layer.largest_rank + -layer.largest_rank % ALIGNMENT for layer in layers]
        self._out, self._in, rank = sum(self._widths), first.shape[1], sum(ranks)
        self._matrix = first.detach()
        if layers[1:] or rank:
            self._matrix = first.new_zeros(self._out + rank, self._in + rank)
            for layer, rows in zip(layers, self._matrix[: self._out].split(self._widths), strict=True):
                layer.move_weight(rows[:, : self._in])
        self._ups = self._matrix[: self._out, self._in :]
        blocks = [rows.split(ranks, 1)[n] for n, rows in enumerate(self._ups.split(self._widths))]
        downs = self._matrix[self._out :, : self._in]
        self._margins = LowRank(downs, [block if block.numel() else None for block in blocks])
        has_bias = any(layer.base.bias is not None for layer in layers)
        self._bias = first.new_zeros(self._out + rank) if has_bias else None
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Readies `decode` for the adapters that are on. Call it whenever weights have changed."""
        self.cast([layer.adapter() for layer in self.layers])
        if self._bias is not None:
            for layer, place in zip(self.layers, self._bias[: self._out].split(self._widths), strict=True):
                if layer.base.bias is not None:
                    place.copy_(layer.base.bias)
        self.is_stale = False

    def decode(self, inputs: Tensor, gate: Tensor | None = None) -> Sequence[Tensor]:
        """As a call, with no cast and no gradient, in two kernels."""
        return self._with_downs(inputs if gate is None else gated(inputs, gate))[0]

    def cast(self, adapters: list[Adapter | None]) -> LowRank:
        self.is_stale, margins = True, self._margins  # they may be another role's, or about to be updated
        for adapter, down, up in zip(adapters, margins.by_layer(margins.downs, 0), margins.ups, strict=True):
            rank = len(adapter.down) if adapter else 0
            if up is not None and rank < len(down):
                down[rank:].zero_()
                up[:, rank:].zero_()
            if up is not None and adapter:
                torch.mul(adapter.down, adapter.scale, out=down[:rank])
                up[:, :rank].copy_(adapter.up)
        return margins

    def outputs(self, rows: Tensor, adapters: LowRank) -> tuple[list[Tensor], Tensor]:
        if self._in > _LOPSIDED * self._out:
            outputs, low_rank = self._with_downs(rows)
            return list(outputs), low_rank.clone()  # it is kept, and as a view it would keep the outputs too
        if self._out > _LOPSIDED * self._in:
            low_rank = linear(rows, adapters.downs)
            both = torch.cat([rows, low_rank], dim=1)
            pairs = zip(self._with_ups(), self.layers, strict=True)
            return [linear(both, weight, layer.base.bias) for weight, layer in pairs], low_rank
        return super().outputs(rows, adapters)

    def gradients(self, output_grads: Sequence[Tensor], adapters: LowRank) -> tuple[Tensor, Tensor]:
        if self._in > _LOPSIDED * self._out:
            low_rank_grad = low_rank_gradient(output_grads, adapters)
            both = torch.cat([*output_grads, low_rank_grad], dim=1)
            return both @ self._matrix[:, : self._in], low_rank_grad
        if self._out > _LOPSIDED * self._in:
            pairs = zip(output_grads, self._with_ups(), strict=True)
            both = sum_of_matmuls([(grad, weight.T) for grad, weight in pairs], None)
            rows_grad, low_rank_grad = both[:, : self._in], both[:, self._in :]
            return rows_grad.addmm_(low_rank_grad, adapters.downs), low_rank_grad
        return super().gradients(output_grads, adapters)

    def _with_ups(self) -> Sequence[Tensor]:
        return self._matrix[: self._out].split(self._widths)

    def _with_downs(self, rows: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        both = linear(rows, self._matrix[:, : self._in], self._bias)
        outputs, low_rank = both[:, : self._out], both[:, self._out :]
        if low_rank.shape[1]:
            outputs.addmm_(low_rank, self._ups.T)
        return outputs.split_with_sizes(self._widths, dim=1), low_rank
