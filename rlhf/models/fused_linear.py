"""Frozen linear layers that read one input, and their adapters, as one operation with its own gradient.

The adapters' down products are made as one, and their up products are summed into the layers' own.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf.models.elementwise import gated, gated_gradients
from rlhf.models.linear_layers import LinearLayer
from rlhf.models.products import product, sum_of_products


@dataclass(frozen=True)
class FusedLinears:
    layers: list[LinearLayer]

    def __call__(self, inputs: Tensor, gate: Tensor | None = None) -> tuple[Tensor, ...]:
        adapters, dtype = [layer.adapter() for layer in self.layers], inputs.dtype
        downs = [each.down * each.scale for each in adapters if each]
        ups = [each.up.to(dtype) if each else None for each in adapters]
        return _Fused.apply(self.layers, inputs, gate, torch.cat(downs).to(dtype) if downs else None, *ups)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layers: list[LinearLayer],
        inputs: Tensor,
        gate: Tensor | None,
        downs: Tensor | None,
        *ups: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """inputs, gate: [rows, in]; downs: [all ranks, in]; ups: [out, rank] for each layer that has one."""
        rows = inputs if gate is None else gated(inputs, gate)
        low_rank = None if downs is None else product(rows, downs)
        outputs = tuple(
            sum_of_products([(rows, layer.weight)], None if up is None else (part, up), layer.base.bias)
            for layer, up, part in zip(layers, ups, _split(low_rank, ups), strict=True)
        )
        ctx.layers, needs_inputs = layers, downs is not None or gate is not None
        ctx.save_for_backward(inputs if needs_inputs else None, gate, low_rank, downs, *ups)
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate, low_rank, downs, *ups = ctx.saved_tensors
        rows = inputs
        rows_grad = gate_grad = downs_grad = adapters = None
        if downs is not None:
            pairs = zip(output_grads, ups, strict=True)
            low_rank_grad = torch.cat([product(grad, up.T) for grad, up in pairs if up is not None], dim=1)
            adapters = low_rank_grad, downs.T
        up_grads = [
            None if up is None else product(part.T, grad.T).T
            for grad, up, part in zip(output_grads, ups, _split(low_rank, ups), strict=True)
        ]
        if gate is not None or ctx.needs_input_grad[1]:
            wide = [(grad, layer.weight.T) for grad, layer in zip(output_grads, ctx.layers, strict=True)]
            rows_grad = sum_of_products(wide, adapters)
        if gate is not None:  # the gated rows are made again, since they are the widest tensor
            rows, rows_grad, gate_grad = gated_gradients(rows_grad, inputs, gate)
        if downs is not None:
            downs_grad = product(low_rank_grad.T, rows.T)
        return None, rows_grad, gate_grad, downs_grad, *up_grads


def _split(low_rank: Tensor | None, ups: Any) -> Any:
    """Each layer's columns."""
    if low_rank is None:
        return ups
    return low_rank.split([0 if up is None else up.shape[1] for up in ups], dim=1)
