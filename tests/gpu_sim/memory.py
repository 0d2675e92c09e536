"""Where a tensor lives. The place is a mark on its storage, so views and `.data` share it."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _functorch

from tests.gpu_sim.card import gpu, thread

HOST, PINNED, DEVICE = "host", "pinned", "device"
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
_MAX_POISONED = 2**22  # elements; the pages of a larger tensor may never be touched


class Allocation:
    """Holds bytes of the card for as long as its storage lives."""

    address = size = counted = 0

    def __init__(self, storage):
        gpu.reserve(storage.nbytes())
        self.address, self.size = storage.data_ptr(), storage.nbytes()
        self.counted = gpu.allocations[self.address] = self.size

    def stop_counting(self):
        gpu.allocated_bytes -= self.counted
        self.counted = 0

    def __del__(self, card=gpu):  # the module's names may be gone when Python exits
        card.allocated_bytes -= self.counted
        card.allocations.pop(self.address, None)


@contextmanager
def unsimulated():
    """Inside, torch is plain torch on the CPU."""
    with DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def storage_of(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def place_of(tensor):
    return getattr(storage_of(tensor), "place", HOST)


def on_device(tensor):
    return place_of(tensor) == DEVICE


def put(tensor, place):
    """Marks new memory, or accounts for memory that has grown."""
    storage = storage_of(tensor)
    if place == HOST or storage is None or storage.device != CPU:
        return
    if place == PINNED:
        gpu.pinned_allocations += not hasattr(storage, "place")
    elif not hasattr(storage, "allocation") or storage.allocation.size != storage.nbytes():
        storage.allocation = None
        storage.allocation = Allocation(storage)
    storage.place = place


def resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    """Stands for `UntypedStorage.resize_`, which moves the memory without any operator."""
    is_on_device = getattr(storage, "place", HOST) == DEVICE
    if is_on_device:
        storage.allocation = None
    with unsimulated():
        resize(storage, size)
        if is_on_device:
            storage.allocation = Allocation(storage)
    return storage


def poison(tensor):
    """Fills memory whose contents CUDA leaves undefined with values that spoil whatever reads them."""
    if tensor.numel() <= _MAX_POISONED:
        is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        tensor.fill_(torch.iinfo(tensor.dtype).max // 2 if is_integer else torch.nan)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, each) for each in value)
    return value


def allocating_on(place):
    return thread.set("allocates_on", place)
