"""A GPU without memory: meta tensors that report `cuda`, with every operation priced and none computed.

Integer tensors keep real values on the side, since lengths and tables decide what a kernel costs. Whatever
the host reads of other tensors is made up: floats are 0, flags are true, and integers are random token ids.
"""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import get_torch_function_mode_stack, set_torch_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.roofline import prices
from benchmarks.roofline.inductor import Lowering
from benchmarks.roofline.kernels import kernel_of, size
from benchmarks.roofline.prices import Bill, Kernel, Timeline

META, CPU = torch.device("meta"), torch.device("cpu")
_MAX_VALUES = 2**25  # bytes of one tensor
_TOKEN_IDS = 1, 100_000
_FREE = {"_unsafe_view", "detach", "lift_fresh", "set_", "resize_", "record_stream"}
_READS = {"_local_scalar_dense", "equal", "allclose"}


@dataclass
class Graph:
    """A captured graph: its kernels of fixed cost, and the steps whose results depend on its inputs."""

    fixed: Bill = field(default_factory=Bill)
    steps: Counter[Callable[[], Kernel | None]] = field(default_factory=Counter)


class Stopwatch:
    """Adds up this processor's time in the model and in torch. The rest is the product's bookkeeping."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def __enter__(self) -> None:
        self.seconds -= 0 if self._depth else time.thread_time()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self.seconds += 0 if self._depth else time.thread_time()


class Device(TorchDispatchMode):
    """Prices each operation on its timeline, and counts the memory that tensors would take."""

    def __init__(self) -> None:
        super().__init__()
        self.timeline, self.stopwatch = Timeline(), Stopwatch()
        self.lowerings: dict[str, Lowering] = {}  # by the name of the compiled function
        self.allocated = self.peak = 0
        self.is_busy = False  # inside an operation, where torch's own Python must see meta tensors as such
        self.capturing: Graph | None = None
        self.is_fusing = False  # inside a compiled function, whose operations are not kernels
        self.log: list[Callable[[], None]] | None = None  # launches and waits, to be made again
        self._known: dict[object, tuple[Any, Kernel | None]] = {}
        self._random = torch.Generator().manual_seed(0)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under this mode, and the guard against it is slow

    def launch(self, kernel: Kernel | Callable[[], Kernel], host: float = prices.LAUNCH_SECONDS) -> None:
        """A function stands for a kernel whose cost depends on values. Each replay calls it again."""
        if callable(kernel) and self.capturing is None:
            with self.unseen():
                kernel = kernel()
        if self.log is not None:
            self.log.append(partial(self.launch, kernel, host))
        if self.capturing is None:
            assert isinstance(kernel, Kernel)
            self.timeline.launch(kernel, host)
            return
        self.timeline.host += host
        if callable(kernel):
            self.capturing.steps[kernel] += 1
        else:
            self.capturing.fixed.add(kernel)

    def replay(self, graph: Graph) -> None:
        with self.unseen():
            bill = Bill()
            bill.extend(graph.fixed)
            for step, times in graph.steps.items():
                if kernel := step():
                    bill.add(kernel, times)
            self.timeline.replay(bill)

    def wait(self) -> None:
        if self.capturing is not None:
            raise RuntimeError("The host cannot wait for the device while a graph is captured.")
        if self.log is not None:
            self.log.append(self.wait)
        self.timeline.wait()

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """For work of our own, which is plain torch and costs nothing."""
        was_busy, self.is_busy, modes = self.is_busy, True, get_torch_function_mode_stack()
        set_torch_function_mode_stack([])
        try:
            with self.stopwatch, _disable_current_modes():
                yield
        finally:
            self.is_busy = was_busy
            set_torch_function_mode_stack(modes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # inference mode skips the layer that would have taken it apart
            with self:
                return func.decompose(*args, **kwargs)
        self.is_busy = True
        try:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs) if func.is_view else self._run(func, args, kwargs)
        finally:
            self.is_busy = False

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs, name = tensors_in([args, list(kwargs.values())]), func.overloadpacket.__name__
        if name in _FREE or not (kwargs.get("device") == META or any(each.is_meta for each in inputs)):
            return func(*args, **kwargs)
        if name in _READS:
            self.wait()
            return self._read(args[0]).item() if name == "_local_scalar_dense" else True
        if name == "copy_" and args[0].is_meta != args[1].is_meta:
            return self._transfer(args[0], args[1], args[2:] == (True,))
        if name == "_to_copy" and args[0].is_meta != (kwargs.get("device", META) == META):
            target = torch.empty_like(args[0], dtype=kwargs.get("dtype"), device=kwargs["device"])
            return self._transfer(self._allocate(target), args[0], kwargs.get("non_blocking", False))
        if name.startswith("index") and any(not each.is_meta for each in inputs if each.dim()):
            self.wait()  # the indices are uploaded first
        result, kernel = self._result(func, name, args, kwargs)
        written = tensors_in([result]) or tensors_in(args[:1])
        if name == "copy_" and (not args[1].is_floating_point() or _state(args[1]).get("has_tokens")):
            _state(args[0])["has_tokens"] = True  # even if they travel as floats
        if kernel is not None and not self.is_fusing:
            self.launch(kernel)
            self._keep_values(func, args, kwargs, inputs, written)
        return result

    def _result(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Kernel | None]:
        """Memoised, since torch works out many shapes in slow Python."""
        key = func, signature(args), signature(list(kwargs.items()))
        if key in self._known:
            layouts, kernel = self._known[key]
            if func._schema.is_mutable:
                return kwargs.get("out", args[0]) if layouts else None, kernel
            results = [self._allocate(torch.empty_strided(*at, dtype=of, device=META)) for *at, of in layouts]
            return results[0] if _is_single(func) else results, kernel
        result = _shape_only(func, args, kwargs)
        outputs = tensors_in([result])
        inputs = tensors_in([args, [value for key, value in kwargs.items() if key != "out"]])
        kernel = None
        if "empty" not in name and (written := outputs or tensors_in(args[:1]))[0].numel():
            kernel = kernel_of(name, inputs, written)
        if not (func._schema.is_mutable and len(outputs) > 1):
            self._known[key] = [(each.shape, each.stride(), each.dtype) for each in outputs], kernel
        for each in () if func._schema.is_mutable else outputs:
            self._allocate(each)
        return result, kernel

    def _allocate(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta and not self.is_fusing:
            self.count_memory(tensor)
        return tensor

    def count_memory(self, tensor: Tensor) -> None:
        """Until the tensor's storage is freed."""
        storage = tensor.untyped_storage()
        if self.allocated + storage.nbytes() > prices.MEMORY_BYTES:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.allocated += storage.nbytes()
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, count: int) -> None:
        self.allocated -= count

    def _transfer(self, target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
        moved = size([source]) * prices.BYTES_PER_SECOND / prices.HOST_BYTES_PER_SECOND
        self.launch(Kernel("copies to and from the host", "upload" if target.is_meta else "read", moved))
        if not non_blocking:
            self.wait()
        if not target.is_meta:
            return target.copy_(self._read(source))
        if _can_have_values(target):
            values(target).copy_(source)
            _state(target)["is_made_up"] = False
        return target

    def _read(self, tensor: Tensor) -> Tensor:
        if _has_values(tensor) and not _state(tensor).get("is_made_up"):
            return values(tensor)
        if (
            tensor.is_floating_point() and not _state(tensor).get("has_tokens")
        ) or tensor.dtype == torch.bool:
            return torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype)
        return torch.randint(*_TOKEN_IDS, tensor.shape, dtype=tensor.dtype, generator=self._random)

    def _keep_values(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: Any) -> None:
        if not all(map(_can_have_values, outputs)):
            return
        is_known = all(_has_values(each) for each in inputs if each.is_meta)
        is_made_up = not is_known or any(_state(each).get("is_made_up") for each in inputs if each.is_meta)
        for each in outputs:
            _state(each)["is_made_up"] = is_made_up
        if is_known:
            real = {key: CPU if key == "device" else _with_values(each) for key, each in kwargs.items()}
            step = partial(_compute, partial(func, *_with_values(args), **real), _with_values(outputs))
            if self.capturing is None:
                step()
            else:
                self.capturing.steps[step] = 1


def tensors_in(items: Any) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_in(item)
    return found


def signature(item: Any) -> Any:
    """All that decides the shapes of a result."""
    if isinstance(item, Tensor):
        return item.shape, item.stride(), item.dtype
    return tuple(map(signature, item)) if isinstance(item, list | tuple) else (type(item), item)


def values(tensor: Tensor) -> Tensor:
    """The same view of an integer tensor's real values, which start as zeros."""
    state = _state(tensor)
    with torch.inference_mode(False):
        if "values" not in state:
            state["values"] = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.uint8)
        return (
            state["values"]
            .view(tensor.dtype)
            .as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        )


def _state(tensor: Tensor) -> dict[str, Any]:
    return vars(tensor.untyped_storage())


def _can_have_values(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.untyped_storage().nbytes() <= _MAX_VALUES


def _has_values(tensor: Tensor) -> bool:
    return "values" in _state(tensor) and not tensor.is_floating_point()


def _with_values(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_with_values(each) for each in item]
    return values(item) if isinstance(item, Tensor) and item.is_meta else item


def _compute(operation: Callable[[], Any], outputs: list[Tensor]) -> None:
    for output, result in zip(outputs, tensors_in([operation()]), strict=False):
        output.copy_(result)


def _shape_only(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def on_meta(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [on_meta(each) for each in item]
        return item.to(META) if isinstance(item, Tensor) and item.dim() else item

    if func._schema.is_mutable and ("out" in kwargs or func.__name__.startswith(("_foreach", "_fused"))):
        return kwargs.get("out")
    return func(*on_meta(args), **kwargs)


@cache
def _is_composite(func: Any) -> bool:
    return func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        func.name(), "CompositeImplicitAutograd"
    )


@cache
def _is_single(func: Any) -> bool:
    return [str(each.type) for each in func._schema.returns] == ["Tensor"]
