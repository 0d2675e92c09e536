"""Frozen linear layers that read one input, and their adapters, as one operation with its own gradient.

The adapters' down products are made as one, and their up products are added in place.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from rlhf.models.linear_layers import LinearLayer
from rlhf.models.products import add_product, product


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
        rows = inputs if gate is None else silu(gate).mul_(inputs)
        outputs = tuple(product(rows, layer.weight, layer.base.bias) for layer in layers)
        low_rank = None if downs is None else product(rows, downs)
        for output, up, part in zip(outputs, ups, _split(low_rank, ups), strict=True):
            if up is not None:
                output.addmm_(part, up.T)
        ctx.layers, needs_inputs = layers, downs is not None or gate is not None
        ctx.save_for_backward(inputs if needs_inputs else None, gate, low_rank, downs, *ups)
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate, low_rank, downs, *ups = ctx.saved_tensors
        opened = None if gate is None else silu(gate)  # made again, since it is the widest tensor
        rows_grad = gate_grad = downs_grad = None
        if downs is not None:
            pairs = zip(output_grads, ups, strict=True)
            low_rank_grad = torch.cat([product(grad, up.T) for grad, up in pairs if up is not None], dim=1)
            downs_grad = product(low_rank_grad.T, (inputs if opened is None else opened * inputs).T)
        up_grads = [
            None if up is None else product(part.T, grad.T).T
            for grad, up, part in zip(output_grads, ups, _split(low_rank, ups), strict=True)
        ]
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            rows_grad = product(output_grads[0], ctx.layers[0].weight.T)
            for grad, layer in zip(output_grads[1:], ctx.layers[1:], strict=True):
                add_product(rows_grad, grad, layer.weight.T)
            if downs is not None:
                rows_grad.addmm_(low_rank_grad, downs)
            if opened is not None:
                inputs_grad = opened.mul_(rows_grad)
                gate_grad = torch.ops.aten.silu_backward.grad_input(
                    rows_grad.mul_(inputs), gate, grad_input=rows_grad
                )
                rows_grad = inputs_grad
        return None, rows_grad, gate_grad, downs_grad, *up_grads


def _split(low_rank: Tensor | None, ups: Any) -> Any:
    """Each layer's columns."""
    if low_rank is None:
        return ups
    return low_rank.split([0 if up is None else up.shape[1] for up in ups], dim=1)
