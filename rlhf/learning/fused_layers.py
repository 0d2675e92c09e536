"""Faster training on a CPU: a frozen linear layer and its adapter as one operation.

The large products go through oneDNN, and the low-rank ones are added in place. Weights are read
directly, so this is for a learner that holds them whole.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models import onednn


def fuse_frozen_layers(model: nn.Module) -> None:
    for layer in onednn.eligible_layers(model):
        if not any(parameter.requires_grad for parameter in layer.base.parameters()):
            layer.module.forward = partial(_forward, layer)


def _forward(layer: onednn.LinearLayer, inputs: Tensor) -> Tensor:
    return _FrozenLinear.apply(inputs, layer.weight, layer.base.bias, *(layer.adapter() or (None, None, 0.0)))


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
    ) -> Tensor:
        """inputs: [..., in]; weight: [out, in]; down: [rank, in]; up: [out, rank]."""
        ctx.weight, ctx.scale = weight, scale
        outputs = onednn.product(inputs, weight, bias)
        if down is not None and up is not None:
            rows = inputs.reshape(-1, inputs.shape[-1])
            low_rank = onednn.product(rows, down) * scale
            outputs.view(len(rows), -1).addmm_(low_rank, up.T)
            ctx.save_for_backward(rows, low_rank, down, up)
        return outputs

    @staticmethod
    def backward(ctx: Any, outputs_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs_grad = onednn.product(outputs_grad, ctx.weight.T) if ctx.needs_input_grad[0] else None
        if not (saved := ctx.saved_tensors):
            return inputs_grad, None, None, None, None, None
        rows, low_rank, down, up = saved
        rows_grad = outputs_grad.reshape(len(rows), -1)
        low_rank_grad = onednn.product(rows_grad, up.T) * ctx.scale
        if inputs_grad is not None:
            inputs_grad.view(len(rows), -1).addmm_(low_rank_grad, down)
        return inputs_grad, None, None, low_rank_grad.T @ rows, (low_rank.T @ rows_grad).T, None
