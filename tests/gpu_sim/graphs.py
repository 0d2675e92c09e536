"""CUDA graphs. A capture computes nothing, and a replay runs no Python of the product."""

import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch

from tests.gpu_sim.arithmetic import compute
from tests.gpu_sim.card import gpu, refuse_if_recorded, thread
from tests.gpu_sim.memory import CPU, map_tensors, on_device, poison, storage_of, tensors_in, unsimulated


class Graph:
    """Stands for `torch.cuda.CUDAGraph`. Like that, it holds addresses and keeps no outside tensor alive."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.kernel_names = Counter()
        self._work, self._own, self._borrowed, self._is_captured = [], {}, {}, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        refuse_if_recorded("Another capture")
        if self._is_captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        thread.graph = self
        gpu.captures += 1

    def capture_end(self):
        thread.graph, self._is_captured = None, True

    def pool(self):
        return 0, id(self)

    def replay(self):
        refuse_if_recorded("A replay")
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        for address, (storage, what) in self._borrowed.items():
            if storage() is None or storage().data_ptr() != address:
                raise RuntimeError(f"The graph uses a tensor that has been freed: {what}.")
        gpu.replays += 1
        gpu.replayed_kernels += self.kernel_names.total()
        gpu.kernel_names.update(self.kernel_names)
        with unsimulated(), torch.inference_mode():
            for work in self._work:
                work()

    def own(self, tensor):
        """What a capture allocates lasts as long as the graph. CUDA would reuse it, so it is not counted."""
        storage = storage_of(tensor)
        self._own[storage.data_ptr()] = storage
        self._borrowed.pop(storage.data_ptr(), None)
        storage.allocation.stop_counting()

    def record(self, function, *args):
        self._work.append(partial(function, *map_tensors(self._by_address, args)))

    def record_operator(self, operator, args, kwargs):
        """Returns what the operator would, with nonsense for values."""
        shapes = map_tensors(_without_values, (args, kwargs))
        if any(each.name == "device" and each.kwarg_only for each in operator._schema.arguments):
            shapes[1]["device"] = torch.device("meta")
        given = dict(zip(map(id, tensors_in(shapes)), tensors_in(args, kwargs), strict=True))
        fresh = []

        def allocate(shape):
            if id(shape) in given:
                return given[id(shape)]
            fresh.append(torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype))
            poison(fresh[-1])
            return fresh[-1]

        result = map_tensors(allocate, operator(*shapes[0], **shapes[1]))
        outputs = [each.data for each in tensors_in(result)] if fresh else []
        self.record(partial(_replay_operator, operator, outputs), args, kwargs)
        return result

    def _by_address(self, tensor):
        with unsimulated():
            if not on_device(tensor):
                return tensor.clone()  # a number, which becomes an argument of the kernel
            storage = storage_of(tensor)
            address = storage.data_ptr()
            if address not in self._own and storage.nbytes():
                self._borrowed.setdefault(address, (weakref.ref(storage), f"{tensor.dtype} {tensor.shape}"))
            memory = torch._C._construct_storage_from_data_pointer(address, CPU, storage.nbytes())
            alias = torch.empty(0, dtype=tensor.dtype)
            return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _without_values(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _replay_operator(operator, outputs, args, kwargs):
    results = tensors_in(compute(operator, args, kwargs))
    for output, result in zip(outputs, results, strict=False):
        output.copy_(result)


@contextmanager
def capture(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    """Stands for `torch.cuda.graph`, which begins with a wait."""
    gpu.wait("capture")
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
