"""Matrix products without gradients, each in the form that is fastest where it runs.

torch's default library is at its best on Intel's processors, and oneDNN is up to twice as fast on AMD's.
The choice goes by the processor and the shape, and not by a timing, so that a run always rounds alike.
"""

import math
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

from rlhf.models.fast_paths import agrees

ALIGNMENT = 8  # a GPU has its fast kernels only for widths that are a multiple of this
Factors = tuple[Tensor, Tensor]
_TYPICAL_ROWS = 32
_FEW_ROWS = range(4, 65)
_MANY_ROWS = 512


def matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs: [rows, in]; weight: [out, in], plain or packed. The result may be stored column by column."""
    if not _is_cpu_fp32(inputs):
        return linear(inputs, weight, bias)
    if _suits_onednn(inputs, weight):
        return _onednn_matmul(inputs, weight, bias)
    if inputs.shape[0] not in _FEW_ROWS or not weight.is_contiguous():
        return linear(inputs, weight, bias)
    # Each thread reads its own part of the weight, once. In the usual order the library would copy it first.
    (width, depth), parts = weight.shape, math.gcd(weight.shape[0], torch.get_num_threads())
    outputs = torch.bmm(weight.view(parts, -1, depth), inputs.T.expand(parts, -1, -1)).view(width, -1).T
    return outputs if bias is None else outputs.add_(bias)


def sum_of_matmuls(wide: list[Factors], low_rank: Factors | None, bias: Tensor | None = None) -> Tensor:
    """Each pair is the inputs and the weight of a `matmul`.

    A GPU adds to an existing result for nothing while it makes a wide product, so there the low rank goes
    first.
    """
    last: list[Factors] = []
    if low_rank is not None:
        wide, last = ([low_rank, *wide], []) if low_rank[0].is_cuda else (wide, [low_rank])
    total = matmul(*wide[0], bias)
    for inputs, weight in wide[1:]:
        if _is_cpu_fp32(inputs) and _suits_onednn(inputs, weight):
            total.add_(_onednn_matmul(inputs, weight))
        else:
            total.addmm_(inputs, weight.T)
    for inputs, weight in last:
        total.addmm_(inputs, weight.T)
    return total


def fp32_matmul(inputs: Tensor, weight: Tensor) -> Tensor:
    """A GPU adds up a bf16 product in fp32, and here hands over that sum unrounded."""
    if inputs.is_cuda and inputs.dtype != torch.float32:
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)
    return matmul(inputs, weight).float()


def pack(weight: Tensor) -> Tensor:
    """The layout that is fastest for a few rows at a time. It may be `weight` itself."""
    return _onednn_pack(weight) if uses_onednn() else weight


@cache
def uses_onednn() -> bool:
    """Its operators are private to torch, so they are tried first."""
    weight, inputs = torch.arange(12.0).view(3, 4), torch.arange(8.0).view(2, 4)

    def in_each_layout() -> list[Tensor]:
        layouts = (weight, weight.T.contiguous().T, _onednn_pack(weight))
        return [_onednn_matmul(inputs, layout) for layout in layouts]

    return is_amd() and agrees("oneDNN", in_each_layout, lambda: [inputs @ weight.T] * 3)


def is_amd() -> bool:
    """Whether this machine's CPU is AMD's."""
    with suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Without AVX-512, which only oneDNN uses on AMD's processors, the default is faster for many rows."""
    if not uses_onednn():
        return False
    return weight.is_mkldnn or len(inputs) < _MANY_ROWS or torch.backends.cpu.get_cpu_capability() == "AVX512"


def _is_cpu_fp32(inputs: Tensor) -> bool:
    return inputs.is_cpu and inputs.dtype == torch.float32


def _onednn_matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def _onednn_pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _TYPICAL_ROWS)
