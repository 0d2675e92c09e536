"""The bytes and FLOPs of torch's own operations."""

import math
from collections.abc import Iterable

from torch import Tensor

from benchmarks.roofline import prices
from benchmarks.roofline.prices import Kernel

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
GATHERS = {"index_select", "embedding", "gather", "index", "take"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_"}
# Passes over the input and the output. A radix sort makes one for each byte of its keys, and topk as many.
_PASSES = {"sort": 4, "topk": 4}
_MAX_ADAPTER_RANKS = 48  # three adapters of the default rank, side by side
_VOCABULARY = range(151_000, 153_000)


def size(tensors: Iterable[Tensor]) -> int:
    """In bytes. An expanded dimension is read once."""
    return sum(
        each.element_size() * math.prod(n for n, step in zip(each.shape, each.stride(), strict=True) if step)
        for each in tensors
    )


def has_vocabulary(tensors: Iterable[Tensor]) -> bool:
    """Whether one has an entry for each token of the vocabulary, in one dimension or in the last two."""
    return any(n in _VOCABULARY for each in tensors for n in (*each.shape, math.prod(each.shape[1:])))


def kernel_of(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> Kernel:
    """`inputs` leaves out an `out` argument."""
    if name in _MATMULS:
        return _matmul(name, inputs, outputs[0])
    if name in GATHERS:
        return Kernel("gathers and scatters", name, 2 * size(outputs))
    if name in _SCATTERS:
        return Kernel("gathers and scatters", name, 2 * size(inputs[1:]))
    read = [] if name in _FILLS else inputs[1:] if name == "copy_" else inputs
    kind = "eager, on logits" if has_vocabulary(inputs + outputs) else "eager, elementwise"
    return Kernel(kind, name, _PASSES.get(name, 1) * size(read + outputs))


def _matmul(name: str, inputs: list[Tensor], output: Tensor) -> Kernel:
    left, right = inputs[-2:]
    rate = prices.MATMUL_FLOPS if left.element_size() == 2 else prices.FP32_MATMUL_FLOPS
    if not all(map(_is_aligned, (left, right, output))):
        name, rate = f"{name}, unaligned", min(rate, prices.UNALIGNED_MATMUL_FLOPS)
    # An adapter's gradient has the rank as its rows, in a transposed tensor.
    widths = right.shape[-2:] + (left.shape[-2:-1] if left.stride(-1) != 1 else ())
    kind = "matmuls of adapters" if min(widths) <= _MAX_ADAPTER_RANKS else "matmuls of layers"
    kind = "matmuls of the head" if has_vocabulary([right]) else kind
    return Kernel(kind, name, size([*inputs, output]), 2 * left.numel() * right.shape[-1], rate)


def _is_aligned(matrix: Tensor) -> bool:
    inner, outer = (-1, -2) if matrix.stride(-1) == 1 else (-2, -1)
    return not any(n * matrix.element_size() % 16 for n in (matrix.shape[inner], matrix.stride(outer)))


def sdpa_flops(query: Tensor, key: Tensor) -> float:
    """Of torch's memory-efficient kernel, which works on tiles of 64 queries."""
    *batch, queries, dim = query.shape
    return 4 * math.prod(batch) * (queries + -queries % 64) * key.shape[-2] * dim
