"""RMSNorm, the rotary embedding and the gate, in fewer passes over memory than the stock forms make.

On a GPU each is one compiled kernel, forwards and backwards. On a CPU they work in place where they can.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlhf.models.compiled import compiled_on_gpu


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """inputs: [..., width]. The weight gets no gradient."""
    if not (inputs.is_cpu and inputs.dtype == torch.float32):  # there torch has one kernel for it
        return functional.rms_norm(inputs, weight.shape, weight, epsilon)
    if inputs.requires_grad:
        return _RmsNorm.apply(inputs, weight, epsilon)
    return (inputs * _inverse_rms(inputs, epsilon)).mul_(weight)


def add_and_norm(
    residual: Tensor, change: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The residual stream after any change, and its `rms_norm`. A GPU adds up their gradients in one go."""
    if residual.is_cuda:
        return _AddAndNorm.apply(residual, change, weight, epsilon)
    total = residual if change is None else residual + change
    return total, rms_norm(total, weight, epsilon)


@compiled_on_gpu
def gated(inputs: Tensor, gate: Tensor) -> Tensor:
    """silu(gate) * inputs, with no gradient."""
    return functional.silu(gate).mul_(inputs)


@compiled_on_gpu
def gated_gradients(output_grad: Tensor, inputs: Tensor, gate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result of `gated` again, and the gradients of its arguments. It may write over `output_grad`."""
    opened, silu_backward = functional.silu(gate), torch.ops.aten.silu_backward
    if gate.is_cuda:
        return opened * inputs, opened * output_grad, silu_backward(output_grad * inputs, gate)
    output, inputs_grad = opened * inputs, opened.mul_(output_grad)
    gate_grad = silu_backward.grad_input(output_grad.mul_(inputs), gate, grad_input=output_grad)
    return output, inputs_grad, gate_grad


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads: [tokens, heads, dim]; cos: [tokens, 1, dim]; sin: [tokens, 1, dim / 2]."""
    return _Rotation.apply(heads, cos, sin) if heads.requires_grad else _rotated(heads, cos, sin, 1)


def _inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    return torch.full_like(length, epsilon).addcmul_(length, length, value=1 / inputs.shape[-1]).rsqrt_()


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    if heads.is_cuda:
        return _rotated_at_once(heads, cos, sin, direction < 0)
    result = heads * cos
    (first, second), (new_first, new_second) = heads.chunk(2, -1), result.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return result


@compiled_on_gpu
def _rotated_at_once(heads: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> Tensor:
    halves = heads.unflatten(-1, (2, -1))
    signs = torch.arange(-1, 2, 2, device=heads.device)[:, None]
    turned = halves.flip(-2) * sin[:, :, None] * (-signs if backwards else signs)
    return (halves * cos.unflatten(-1, (2, -1)) + turned).flatten(-2)


@compiled_on_gpu
def _added_and_normed(
    residual: Tensor, change: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor | None, Tensor, Tensor]:
    total = residual.float() if change is None else residual.float() + change.float()
    factor = (total.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    normed = (total * factor * weight).to(residual.dtype)
    return None if change is None else total.to(residual.dtype), normed, factor


@compiled_on_gpu
def _sum_gradient(
    total_grad: Tensor, normed_grad: Tensor, total: Tensor, factor: Tensor, weight: Tensor
) -> Tensor:
    grad, unit = normed_grad.float() * weight, total * factor
    return (total_grad + factor * (grad - unit * (grad * unit).mean(-1, keepdim=True))).to(total.dtype)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, change: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        total, normed, factor = _added_and_normed(residual, change, weight, epsilon)
        total = residual.view_as(residual) if total is None else total
        ctx.save_for_backward(total, factor, weight)
        return total, normed

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor, normed_grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = _sum_gradient(total_grad, normed_grad, *ctx.saved_tensors)
        return grad, grad if ctx.needs_input_grad[1] else None, None, None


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
