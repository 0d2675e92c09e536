"""CUDA's rules for each of torch's operators: which tensors it takes, and when it makes the host wait."""

from functools import cache

import torch
from torch._C import DisableTorchFunction, DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu_sim.arithmetic import compute
from tests.gpu_sim.card import gpu, thread
from tests.gpu_sim.compiler import count_operator
from tests.gpu_sim.copies import copy_across
from tests.gpu_sim.memory import DEVICE, on_device, poison, put, storage_of, tensors_in

# The host needs a value, or the size of the result.
_READS = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
}
_TAKE_A_NUMBER = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_COMPOSITE = DispatchKey.CompositeImplicitAutograd


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard against it costs time at every operator

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with DisableTorchFunction():
            if _is_composite(operator):  # in inference mode it arrives whole
                with self:
                    return operator._op_dk(_COMPOSITE, *args, **kwargs)
            if _only_describes(operator):
                result = operator(*args, **kwargs)
                if operator.overloadpacket is torch.ops.aten.resize_ and on_device(result):
                    put(result, DEVICE)
                return result
            inputs = tensors_in(args, kwargs)
            if not _runs_on_device(operator, inputs):
                return operator(*args, **kwargs)
            return _run(operator, args, kwargs, inputs)


def _runs_on_device(operator, inputs):
    name = operator.overloadpacket.__name__
    if not inputs or name.startswith("new_") or name.endswith("_like"):
        return thread.allocates_on == DEVICE
    return any(map(on_device, inputs))


def _run(operator, args, kwargs, inputs):
    name = operator.overloadpacket.__name__
    if name == "copy_" and on_device(args[0]) != on_device(args[1]):
        return copy_across(*args, **kwargs)
    if not name.startswith("new_") and not name.endswith("_like"):
        _check_places(operator, args, kwargs, inputs)
    if kind := _wait_of(name, args, kwargs):
        gpu.wait(kind)
    if name in _EMPTY:
        result = operator(*args, **kwargs)
        poison(result)
    elif thread.graph is not None:
        result = thread.graph.record_operator(operator, args, kwargs)
    else:
        result = compute(operator, args, kwargs)
    outputs = tensors_in(result)
    if name == "_local_scalar_dense":
        gpu.bytes_to_host += args[0].nbytes
    elif name not in _EMPTY and (not outputs or any(each.numel() for each in outputs)):
        count_operator(name)
    for output in outputs:
        put(output, DEVICE)
        if thread.graph is not None and not any(storage_of(output) is storage_of(each) for each in inputs):
            thread.graph.own(output)
    return result


def _check_places(operator, args, kwargs, inputs):
    """A host tensor may only stand for a number, or be an index."""
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if operator.overloadpacket.__name__ in _INDEXING:
        inputs = tensors_in(args[0], args[2:])
    written = tensors_in(args[0] if operator.overloadpacket.__name__.endswith("_") else (), kwargs.get("out"))
    if any(each.dim() and not on_device(each) for each in inputs) or not all(map(on_device, written)):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found cuda:0 and cpu, in {operator}"
        )


def _wait_of(name, args, kwargs):
    if name in _READS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        return "read"
    if name.startswith("grouped_mm_fallback") or (name == "_grouped_mm" and args[0].dtype != torch.bfloat16):
        return "read"  # only bf16 has a kernel, and for the rest the host loops over the groups
    if name in _TAKE_A_NUMBER and isinstance(args[-1], torch.Tensor) and on_device(args[-1]):
        return "read"
    if name not in _INDEXING:
        return None
    indices, values = tensors_in(args[1]), tensors_in(args[2:])
    masks = [each for each in indices if each.dtype == torch.bool and on_device(each)]
    if len(masks) == len(indices) == 1 and values and not on_device(values[0]):
        return None  # `x[mask] = number` is a masked fill
    if masks:
        return "read"
    return None if all(map(on_device, indices + values)) else "upload"


@cache
def _is_composite(operator):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and has(name, _COMPOSITE) and not has(name, DispatchKey.CPU)


@cache
def _only_describes(operator):
    """It touches a tensor's shape or strides, and no values."""
    return (
        operator.is_view
        or torch.Tag.inplace_view in operator.tags
        or operator.namespace in ("profiler", "prim")
        or operator.overloadpacket.__name__ in ("_unsafe_view", "set_", "is_same_size", "unsafe_split")
    )
