"""A bucket of weights as one flat tensor of bytes, which never leaves its device."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes, which suits every dtype
Layout = list[tuple[str, list[int], str]]  # each weight's name, shape and dtype


@dataclass(frozen=True)
class Manifest:
    """Describes a packed bucket. It goes through the controller, and the bytes go directly."""

    layout: Layout
    checksum: int
    handles: dict[str, str] = field(default_factory=dict)  # to shared memory, by device


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    """The order and form in which these tensors are packed."""
    return [(name, list(e.shape), str(e.dtype).removeprefix("torch.")) for name, e in tensors.items()]


def packed_bytes(layout: Layout) -> int:
    """The length of the flat tensor."""
    return sum(size + -size % _ALIGNMENT for size in _sizes(layout))


def pack(tensors: Mapping[str, Tensor], flat: Tensor) -> None:
    """Copies the tensors into `flat`. Padding is cleared, so that equal weights have equal checksums."""
    layout = layout_of(tensors)
    for target, tensor in zip(unpack(flat, layout).values(), tensors.values(), strict=True):
        copy(tensor, target)
    for start, size in _places(layout):
        if padding := -size % _ALIGNMENT:
            flat[start + size : start + size + padding].zero_()


def copy(source: Tensor, target: Tensor) -> None:
    """Copies a tensor, through NumPy where it can. On one core, torch's copy takes almost twice as long."""
    is_plain = all(each.is_cpu and each.is_contiguous() for each in (source, target))
    if is_plain and (source.dtype, source.shape) == (target.dtype, target.shape) and source.numel():
        old, new = (each.detach().view(-1).view(torch.uint8).numpy() for each in (target, source))
        np.copyto(old, new)
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(source)


def unpack(flat: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Views of the flat tensor, with no copy."""
    return {
        name: flat[start : start + size].view(getattr(torch, dtype)).view(shape)
        for (name, shape, dtype), (start, size) in zip(layout, _places(layout), strict=True)
    }


def checksum(flat: Tensor) -> int:
    """The wrapping sum of its 64-bit words, which a GPU computes at the speed of its memory."""
    return int(flat.view(torch.int64).sum())


def _sizes(layout: Layout) -> Iterator[int]:
    return (math.prod(shape) * getattr(torch, dtype).itemsize for _, shape, dtype in layout)


def _places(layout: Layout) -> Iterator[tuple[int, int]]:
    start = 0
    for size in _sizes(layout):
        yield start, size
        start += size + -size % _ALIGNMENT
