"""Frozen linear layers that read one input, and their adapters, as one operation with its own gradient.

The adapters' down products are made as one, and their up products are summed into the layers' own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf.models.kernels.elementwise import gated, gated_gradients
from rlhf.models.kernels.linear_layers import Adapter, LinearLayer
from rlhf.models.kernels.products import fp32_matmul, matmul, sum_of_matmuls


class LowRank(NamedTuple):
    """The adapters of several layers in the model's dtype, with their scales in the down matrices."""

    downs: Tensor  # [all ranks, in]
    ups: list[Tensor | None]  # [out, rank] for each layer that has one

    def by_layer(self, columns: Tensor, dim: int = 1) -> Sequence[Tensor]:
        """Splits low-rank columns into each layer's own."""
        return columns.split([0 if up is None else up.shape[1] for up in self.ups], dim)


class FusedLinears:
    """Runs layers with one input, and whichever adapters are on."""

    def __init__(self, layers: list[LinearLayer]) -> None:
        self.layers = layers

    def __call__(self, inputs: Tensor, gate: Tensor | None = None) -> tuple[Tensor, ...]:
        adapters = [layer.adapter() for layer in self.layers]
        trained = [weight for each in adapters if each for weight in (each.down, each.up)]
        return _Fused.apply(self, adapters, inputs, gate, *trained)

    def cast(self, adapters: list[Adapter | None]) -> LowRank:
        """The adapters' matrices in the base's dtype, with the down projections stacked."""
        dtype = self.layers[0].weight.dtype
        downs = torch.cat([each.down * each.scale for each in adapters if each]).to(dtype)
        return LowRank(downs, [each.up.to(dtype) if each else None for each in adapters])

    def outputs(self, rows: Tensor, adapters: LowRank) -> tuple[list[Tensor], Tensor]:
        """Each layer's, and the result of the down products."""
        low_rank = matmul(rows, adapters.downs)
        return [
            sum_of_matmuls([(rows, layer.weight)], None if up is None else (part, up), layer.base.bias)
            for layer, up, part in zip(self.layers, adapters.ups, adapters.by_layer(low_rank), strict=True)
        ], low_rank

    def gradients(self, output_grads: Sequence[Tensor], adapters: LowRank) -> tuple[Tensor, Tensor]:
        """Of the rows, and of the result of the down products."""
        low_rank_grad = low_rank_gradient(output_grads, adapters)
        return self.rows_gradient(output_grads, (low_rank_grad, adapters.downs.T)), low_rank_grad

    def rows_gradient(self, output_grads: Sequence[Tensor], adapted: tuple[Tensor, Tensor] | None) -> Tensor:
        """The gradient at the layers' shared input."""
        pairs = zip(output_grads, self.layers, strict=True)
        return sum_of_matmuls([(grad, layer.weight.T) for grad, layer in pairs], adapted)


def low_rank_gradient(output_grads: Sequence[Tensor], adapters: LowRank) -> Tensor:
    """The gradient at the adapters' low-rank activations, side by side."""
    pairs = zip(output_grads, adapters.ups, strict=True)
    first, *others = (matmul(grad, up.T) for grad, up in pairs if up is not None)
    return torch.cat([first, *others], dim=1) if others else first


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        linears: FusedLinears,
        adapters: list[Adapter | None],
        inputs: Tensor,
        gate: Tensor | None,
        *trained: Tensor,
    ) -> tuple[Tensor, ...]:
        """inputs, gate: [rows, in]. `trained` are the adapters' matrices, named again for their gradients."""
        rows, low_rank = inputs if gate is None else gated(inputs, gate), None
        ctx.linears, ctx.adapters, ctx.cast = linears, adapters, linears.cast(adapters) if trained else None
        if trained:
            outputs, low_rank = linears.outputs(rows, ctx.cast)
        else:
            outputs = [matmul(rows, layer.weight, layer.base.bias) for layer in linears.layers]
        ctx.save_for_backward(inputs if trained or gate is not None else None, gate, low_rank)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows, gate, low_rank), cast = ctx.saved_tensors, ctx.cast
        rows_grad = gate_grad = None
        if cast is None:
            rows_grad = ctx.linears.rows_gradient(output_grads, None)
        elif gate is not None or ctx.needs_input_grad[2]:
            rows_grad, low_rank_grad = ctx.linears.gradients(output_grads, cast)
        else:
            low_rank_grad = low_rank_gradient(output_grads, cast)
        if gate is not None:  # the gated rows are made again, since they are the widest tensor
            assert rows_grad is not None
            rows, rows_grad, gate_grad = gated_gradients(rows_grad, rows, gate)
        trained_grads = []
        if cast is not None:
            parts = cast.by_layer(fp32_matmul(low_rank_grad.T, rows.T), dim=0), cast.by_layer(low_rank)
            for adapter, grad, down_grad, part in zip(ctx.adapters, output_grads, *parts, strict=True):
                if adapter:
                    rank, up_grad = len(adapter.down), fp32_matmul(part.T, grad.T)
                    trained_grads += [down_grad[:rank] * adapter.scale, up_grad[:rank].T]
        return None, None, rows_grad, gate_grad, *trained_grads
