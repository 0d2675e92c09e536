"""Log-probabilities under a frozen head. Their gradient is made at once, so no logits are kept."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.models.compiled import compiled_on_gpu
from rlhf.models.kernels.products import ALIGNMENT, fp32_matmul, matmul


@dataclass(frozen=True)
class LogitScale:
    """Turns the head's products into logits."""

    scale: float
    softcap: float | None
    temperature: float

    @property
    def factors(self) -> tuple[float | None, float]:
        """Inside the soft cap's tanh if there is one, and outside it."""
        if self.softcap is None:
            return None, self.scale / self.temperature
        return self.scale / self.softcap, self.softcap / self.temperature

    def apply(self, products: Tensor) -> Tensor:
        """Turns the output layer's products into logits."""
        inner, outer = self.factors
        products = products if inner is None else torch.tanh(products * inner)
        return products if outer == 1 else products * outer


def aligned(weight: Tensor) -> Tensor:
    """With as many rows as a GPU's fast kernels need. Most models have that many, and are not copied."""
    spare = -len(weight) % ALIGNMENT
    return pad(weight, (0, 0, 0, spare)) if spare else weight


def fused_logprobs(weight: Tensor, size: int, scaling: LogitScale, hidden: Tensor, targets: Tensor) -> Tensor:
    """Only the weight's first `size` rows are tokens."""
    inner, outer = scaling.factors
    weight, needs_slope = aligned(weight) if weight.is_cuda else weight[:size], hidden.requires_grad
    with torch.no_grad():
        products = fp32_matmul(hidden, weight).contiguous()
        if products.is_cuda:  # as tensors, so that another temperature needs no other kernel
            inside = None if inner is None else products.new_full((), inner)
            dtype = weight.dtype if needs_slope else None
            logprobs, excess = _in_one_kernel(
                products, targets, size, inside, products.new_full((), outer), dtype
            )
        else:
            logprobs, excess = _in_one_buffer(products, targets, inner, outer, needs_slope)
        if excess is None:
            return logprobs
        slope = matmul(excess.to(weight.dtype), weight.T).mul_(-outer * (inner or 1))
    return with_slope(logprobs, hidden, slope)


def with_slope(logprobs: Tensor, hidden: Tensor, slope: Tensor) -> Tensor:
    """`logprobs`, each with its row of `slope` as its gradient by that row of `hidden`."""
    return _WithSlope.apply(logprobs, hidden, slope)


def _in_one_buffer(
    logits: Tensor, targets: Tensor, inner: float | None, outer: float, needs_slope: bool
) -> tuple[Tensor, Tensor | None]:
    """The products become logits, then probabilities, then the excess of those over the targets."""
    flattening = None if inner is None else 1 - logits.mul_(inner).tanh_().square()
    logits, chosen = logits if outer == 1 else logits.mul_(outer), targets[:, None]
    # Measured from the likeliest token, whose probability cannot underflow.
    behind = logits.gather(1, chosen)[:, 0] - logits.amax(1)
    probabilities = torch.softmax(logits, 1, out=logits)
    logprobs = behind + probabilities.amax(1).log()
    if not needs_slope:
        return logprobs, None
    excess = probabilities.scatter_add_(1, chosen, probabilities.new_full(chosen.shape, -1))
    return logprobs, excess if flattening is None else excess.mul_(flattening)


@compiled_on_gpu
def _in_one_kernel(
    products: Tensor,
    targets: Tensor,
    size: int,
    inner: Tensor | None,
    outer: Tensor,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None]:
    """The same, with the excess in `dtype`, if one is given."""
    ids = torch.arange(products.shape[1], device=products.device)
    capped = products if inner is None else torch.tanh(products * inner)
    logits, is_target = torch.where(ids < size, capped * outer, -torch.inf), ids == targets[:, None]
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    if dtype is None:
        return chosen, None
    excess = logprobs.exp() - is_target.float()
    return chosen, (excess if inner is None else excess * (1 - capped.square())).to(dtype)


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logprobs: Tensor, hidden: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return logprobs.clone()

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[None, Tensor, None]:
        (slope,) = ctx.saved_tensors
        return None, output_grad[:, None].to(slope.dtype) * slope, None
