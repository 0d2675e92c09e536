"""RMSNorm and the rotary embedding, in about half the passes over memory that the stock forms make."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """inputs: [..., width]. The weight gets no gradient."""
    if not (inputs.is_cpu and inputs.dtype == torch.float32):  # there torch has one kernel for it
        return functional.rms_norm(inputs, weight.shape, weight, epsilon)
    if inputs.requires_grad:
        return _RmsNorm.apply(inputs, weight, epsilon)
    return (inputs * _inverse_rms(inputs, epsilon)).mul_(weight)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads: [tokens, heads, dim]; cos: [tokens, 1, dim]; sin: [tokens, 1, dim / 2]."""
    return _Rotation.apply(heads, cos, sin) if heads.requires_grad else _rotated(heads, cos, sin, 1)


def _inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    return torch.full_like(length, epsilon).addcmul_(length, length, value=1 / inputs.shape[-1]).rsqrt_()


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result = heads * cos
    (first, second), (new_first, new_second) = heads.chunk(2, -1), result.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return result


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factor = _inverse_rms(inputs, epsilon)
        ctx.save_for_backward(inputs, weight, factor)
        return (inputs * factor).mul_(weight)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight, factor = ctx.saved_tensors
        grad = output_grad * weight
        along_inputs = (grad * inputs).mean(-1, keepdim=True) * factor.square()
        return grad.addcmul_(inputs, along_inputs, value=-1).mul_(factor), None, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _rotated(output_grad, cos, sin, -1), None, None
