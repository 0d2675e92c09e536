"""Moves Adam's moments to the host while a generator uses the GPU."""

import torch
from torch import Tensor

from rlhf.models.backend import MOMENTS


def moments_of(adam: torch.optim.Optimizer) -> list[Tensor]:
    return [state[moment] for state in adam.state.values() for moment in MOMENTS]


class Offload:
    """Frees the memory behind some tensors, and later restores it. They must not be used in between.

    The tensors themselves stay, so the views that ZeRO keeps of them stay valid too. The host's buffers are
    pinned, which makes the copies several times faster, and are kept, since pinning takes longer than a copy.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors, self._buffers, self._is_away = tensors, list[Tensor](), False
        self._bytes = [each.untyped_storage().nbytes() for each in tensors]

    def to_host(self) -> None:
        if self._is_away or not self._tensors:
            return
        on_gpu = self._tensors[0].is_cuda
        self._buffers = self._buffers or [
            torch.empty(each.shape, dtype=each.dtype, pin_memory=on_gpu) for each in self._tensors
        ]
        for buffer, tensor in zip(self._buffers, self._tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize()
        for tensor in self._tensors:
            tensor.untyped_storage().resize_(0)
        self._is_away = True

    def to_device(self) -> None:
        """The copies only join the GPU's queue, ahead of whatever reads the tensors."""
        if self._is_away:
            for buffer, tensor, size in zip(self._buffers, self._tensors, self._bytes, strict=True):
                tensor.untyped_storage().resize_(size)
                tensor.copy_(buffer, non_blocking=True)
            self._is_away = False
