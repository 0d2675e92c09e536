"""Copies between the host and the device. Only one that is non-blocking and pinned spares the host a wait."""

import torch

from tests.gpu_sim.card import gpu, refuse_if_recorded
from tests.gpu_sim.memory import PINNED, on_device, place_of, poison, storage_of, unsimulated


class QueuedRead:
    """Its target holds nonsense until the host has waited."""

    def __init__(self, target, source):
        self.host, self._values = target.data, target.copy_(source).clone()
        poison(self.host)

    def finish(self):
        with unsimulated(), torch.inference_mode():
            self.host.copy_(self._values)


class QueuedUpload:
    """The card may read its source at any time until the host has waited."""

    def __init__(self, target, source):
        self.host, self._values = source.data, source.clone()
        target.copy_(source)

    def finish(self):
        with unsimulated():
            if not torch.allclose(self.host, self._values, rtol=0, atol=0, equal_nan=True):
                raise RuntimeError("Pinned memory was changed while a copy from it was still queued.")


def copy_across(target, source, non_blocking=False):
    if not target.numel():
        return target
    is_upload = on_device(target)
    host = source if is_upload else target
    if is_upload:
        gpu.bytes_to_device += target.nbytes
    else:
        gpu.bytes_to_host += target.nbytes
    if not non_blocking or place_of(host) != PINNED:
        gpu.wait("upload" if is_upload else "read")
        return target.copy_(source)
    refuse_if_recorded("A copy between the host and the device")
    # The card makes its copies in order, so this one sees what an earlier one did to the same memory.
    same = [copy for copy in gpu.copies if storage_of(copy.host) is storage_of(host)]
    if any(isinstance(copy, QueuedRead) == is_upload for copy in same):
        gpu.finish(same)
    gpu.copies.append((QueuedUpload if is_upload else QueuedRead)(target, source))
    return target
