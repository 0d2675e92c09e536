"""The calls of torch's Python interface that name a device. Below this layer every tensor is on the CPU."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.gpu_sim.card import gpu
from tests.gpu_sim.memory import (
    CPU,
    DEVICE,
    HOST,
    PINNED,
    allocating_on,
    on_device,
    place_of,
    put,
    tensors_in,
    unsimulated,
)

_UNCHANGED = {"__get__", "device", "_parse_to", "size", "dim", "numel", "stride", "data_ptr", "view"}


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _UNCHANGED:
            return function(*args, **kwargs)
        return _SPECIAL.get(name, _call)(function, *args, **kwargs)


def _place(device):
    if isinstance(device, int) or torch.device(device).type == "cuda":
        if (device if isinstance(device, int) else torch.device(device).index) not in (None, 0):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return DEVICE
    return HOST


def _call(function, /, *args, **kwargs):
    """What a call makes goes to the device that it names, or else to that of its arguments."""
    if kwargs.get("device") is None:
        place = DEVICE if any(map(on_device, tensors_in(args, kwargs))) else HOST
    elif (place := _place(kwargs["device"])) == DEVICE:
        kwargs["device"] = CPU
    is_pinned = kwargs.pop("pin_memory", False)
    if is_pinned and place == DEVICE:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    with allocating_on(place):
        result = function(*args, **kwargs)
    if is_pinned:
        put(result, PINNED)
    return result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, place, dtype, non_blocking):
        context.origin = DEVICE if on_device(tensor) else HOST, tensor.dtype
        with unsimulated():
            moved = torch.empty_like(tensor, dtype=dtype)
        put(moved, PINNED if place == HOST and non_blocking else place)
        return moved.copy_(tensor, non_blocking)

    @staticmethod
    def backward(context, gradient):
        return _Move.apply(gradient, *context.origin, False), None, None, None


def _to(function, tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    dtype = dtype or tensor.dtype
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    if device is None or (_place(device) == DEVICE) == on_device(tensor):
        return tensor.to(device and CPU, dtype, copy=copy, memory_format=layout or torch.preserve_format)
    return _Move.apply(tensor, _place(device), dtype, non_blocking)


def _from_data(function, /, *args, device=None, requires_grad=False, **kwargs):
    """Python's values become a tensor in ordinary memory first, and are then copied."""
    data = args[-1] if args else kwargs["data"]
    if device is None and args and isinstance(args[0], Tensor):
        device = args[0].device
    if isinstance(data, Tensor):
        is_copy = function.__name__ in ("tensor", "new_tensor")
        dtype = kwargs.get("dtype") or args[0].dtype
        result = _to(None, data.detach() if is_copy else data, device=device, dtype=dtype, copy=is_copy)
    else:
        for _ in filter(on_device, tensors_in(data)):
            gpu.wait("read")
        is_pinned, is_moved = kwargs.pop("pin_memory", False), device is not None and _place(device) == DEVICE
        with unsimulated():
            result = function(*args, device=CPU if is_moved else device, **kwargs)
        put(result, PINNED if is_pinned else HOST)
        result = _to(None, result, device) if is_moved else result
    return result.requires_grad_() if requires_grad else result


def _pin_memory(function, tensor):
    if on_device(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if place_of(tensor) != PINNED:
        put(tensor := tensor.clone(), PINNED)
    return tensor


def _numpy(function, tensor, *args, **kwargs):
    if on_device(tensor) and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return _read(function, tensor, *args, **kwargs)


def _read(function, tensor, *args, **kwargs):
    tensor = _to(None, tensor, CPU) if on_device(tensor) else tensor
    with unsimulated():
        return function(tensor, *args, **kwargs)


def _deep_copy(function, tensor, memo):
    with unsimulated():
        copied = function(tensor, memo)
    put(copied, DEVICE if on_device(tensor) else HOST)
    return copied


def _set_attribute(function, tensor, value):
    is_gradient = function.__self__ is Tensor.grad and value is not None
    if is_gradient and on_device(tensor) != on_device(value):
        raise RuntimeError("attempting to assign a gradient to a tensor on another device")
    return function(tensor, value)


def _one_hot(function, indices, num_classes=-1):
    """The CPU's checks the indices by reading them, and CUDA's does not."""
    if num_classes < 0 or not on_device(indices):
        return _call(function, indices, num_classes)
    return (indices[..., None] == _call(torch.arange, num_classes, device=indices.device)).long()


_SPECIAL = {
    "to": _to,
    "cpu": lambda _, tensor, **kwargs: _to(None, tensor, CPU, **kwargs),
    "cuda": lambda _, tensor, device=None, **kwargs: _to(None, tensor, device or 0, **kwargs),
    "type_as": lambda _, tensor, other: _to(None, tensor, other),
    "pin_memory": _pin_memory,
    "is_pinned": lambda _, tensor: place_of(tensor) == PINNED,
    "record_stream": lambda _, tensor, stream: None,
    "__deepcopy__": _deep_copy,
    "__set__": _set_attribute,
    "one_hot": _one_hot,
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "new_tensor"), _from_data),
    **dict.fromkeys(("numpy", "__array__"), _numpy),
    **dict.fromkeys(("tolist", "__repr__"), _read),
}
