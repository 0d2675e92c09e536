"""A fast path is used only once it has given the plain path's result, on this machine and these libraries."""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf.errors import describe

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}
Probe = Callable[[], Sequence[Tensor]]


def agrees(name: str, fast: Probe, plain: Probe, dtype: torch.dtype = torch.float32) -> bool:
    """Whether a fast path gives the plain one's tensors within rounding. If not, it warns."""
    expected = plain()
    try:
        errors = [relative_error(*pair) for pair in zip(fast(), expected, strict=True)]
    except Exception as error:  # a compiler, a driver or a private operator can fail in any way
        return fall_back(name, describe(error).splitlines()[0])
    if wrong := [error for error in errors if not error < _TOLERANCE[dtype]]:
        return fall_back(name, f"it differs from the plain path by {wrong[0]:.2g}")
    return True


def fall_back(name: str, reason: str) -> bool:
    """Warns that a fast path is off, and returns False."""
    print(f"warning: running without {name}, which is slower but as exact: {reason}", file=sys.stderr)
    return False


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference, as a share of the expected tensor's norm."""
    actual, expected = actual.detach().float(), expected.detach().float()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-12))


def noise(like: Tensor, *shape: int, seed: int = 0) -> Tensor:
    """From a stream of its own, so that a probe changes no run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(like.device, like.dtype)


@torch.enable_grad()
def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The result, and each input's gradient in a random direction."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result, leaves, noise(result, *result.shape, seed=1))]
