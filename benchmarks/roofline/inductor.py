"""What `torch.compile` makes of a function on an H100. Dynamo and Inductor run, on fake CUDA tensors."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import sympy
import torch
import triton
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

from benchmarks.roofline import prices

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block_optin=232448,
    warp_size=32,
    total_memory=prices.MEMORY_BYTES,
    L2_cache_size=50 * 2**20,
    gcnArchName="",
)


@dataclass(frozen=True)
class Generated:
    """One of Inductor's Triton kernels."""

    source: str
    moved_bytes: Any  # an expression in the sizes that were left variable

    def spilled_bytes(self, capability: int) -> int:
        """The least among the block sizes that Inductor would time, compiled for such a GPU as sm_90."""
        source = re.sub(r"Placeholder\.\w+", "kernel", self.source)
        source = source.replace("cc=90, major=9", f"cc={capability}, major={capability // 10}")
        with _as_on_h100(), tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            tuner, spills = PyCodeCache.load(source).kernel, list[int]()
            for blocks in tuner.configs:
                compiled = tuner._precompile_config(blocks).kernel
                assert compiled.metadata.target.arch == capability
                Path(file.name).write_bytes(compiled.asm["cubin"])
                command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
                spills += map(int, re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True)))
                if not spills[-1]:
                    break
        return min(spills)


class _Lowered(BaseException):
    """Ends a compilation once its source is written, since nothing can be run."""


class Lowering:
    """Stands for one compiled function. Dynamo's own guards decide when it is compiled again."""

    def __init__(self, function: Callable[..., Any], dynamic: bool | None = None) -> None:
        self.variants: list[list[Generated]] = []
        self._mode, self._moved = FakeTensorMode(), list[int]()
        self._compiled = torch._dynamo.optimize(self._compile, nopython=True, dynamic=dynamic)(function)

    def moved_bytes(self, *args: Any, **kwargs: Any) -> list[int]:
        """Of each kernel that this call would launch."""
        with _as_on_h100():
            inputs = list(map(self._fake, args))
            self._compiled(*inputs, **kwargs)
        return self._moved

    def _fake(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        with self._mode:
            length = item.untyped_storage().nbytes() // item.element_size()
            whole = torch.empty(length, dtype=item.dtype)
            fake = whole.as_strided(item.shape, item.stride(), item.storage_offset()).detach()
        vars(fake).update({key: mark for key, mark in vars(item).items() if "dynamo" in key})
        return fake

    def _compile(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        kernels = _generate(graph, examples)
        self.variants.append(kernels)
        symbols = {n: each.node.expr for n, each in enumerate(examples) if isinstance(each, torch.SymInt)}
        outputs = len(tree_leaves(graph.graph.output_node().args))

        def run(*inputs: Any) -> list[None]:
            sizes = {symbol: inputs[place] for place, symbol in symbols.items()}
            self._moved = [int(each.moved_bytes.xreplace(sizes)) for each in kernels]
            return [None] * outputs

        return run


def _generate(graph: torch.fx.GraphModule, examples: list[Any]) -> list[Generated]:
    kernels, define = [], TritonScheduling.define_kernel

    def record(scheduling: Any, source: str, schedule: Any, kernel: Any) -> Any:
        name = define(scheduling, source, schedule, kernel)
        kernels.append(Generated(source, _moved_bytes(source, kernel)))
        return name

    def stop(lowering: GraphLowering) -> None:
        lowering.codegen()
        if any(node.is_extern() for node in lowering.scheduler.nodes):
            raise NotImplementedError("A compiled function calls a library's kernel, which has no price.")
        raise _Lowered

    with (
        patch.object(TritonScheduling, "define_kernel", record),
        patch.object(GraphLowering, "compile_to_module", stop),
        suppress(_Lowered),
    ):
        compile_fx.compile_fx(graph, examples, inner_compile=_compile_for_cuda)
    return kernels


def _compile_for_cuda(graph: torch.fx.GraphModule, examples: list[Any], **options: Any) -> Any:
    """A CPU build of torch cannot trace CUDA tensors, so the graph is moved once it has been traced."""
    device = torch.device("cuda", 0)

    def moved(tensor: Any) -> Tensor:
        with tensor.fake_mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    for node in graph.graph.nodes:
        node.meta["val"] = tree_map_only(Tensor, moved, node.meta.get("val"))
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    graph.recompile()
    return compile_fx.compile_fx_inner(graph, tree_map_only(Tensor, moved, examples), **options)


def _moved_bytes(source: str, kernel: Any) -> Any:
    """A reduction reads a row again in each pass over it, unless the cache holds one for each processor."""
    arguments, total = kernel.args, sympy.Integer(0)
    changed = {
        name: each.inner_name
        for name, each in arguments.inplace_buffers.items()
        if hasattr(each, "inner_name")
    }
    pointers = {
        pointer: name
        for name, pointer in (arguments.input_buffers | arguments.output_buffers | changed).items()
        if isinstance(pointer, str)
    }
    for pointer, name in pointers.items():
        buffer, load = V.graph.get_buffer(name), f"tl.load({pointer} "
        width, passes = V.graph.get_dtype(name).itemsize, int(load in source)
        if kernel.features.is_reduction():
            row = width * int(kernel.features.reduction_numel)
            if row * H100.multi_processor_count > H100.L2_cache_size:
                passes = max(passes, sum(load in loop for loop in source.split("for r0_offset")[1:]))
        total += (passes + (f"tl.store({pointer} " in source)) * width * buffer.get_numel()
    return total


@contextmanager
def _as_on_h100() -> Iterator[None]:
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0
    )
    with ExitStack() as stack:
        for each in (
            patch.multiple(
                torch.cuda,
                is_available=lambda: False,  # or Dynamo would save its random state
                current_device=lambda: 0,
                get_device_properties=lambda *_: H100,
                get_device_capability=lambda *_: (H100.major, H100.minor),
                _exchange_device=lambda _: 0,
                _maybe_exchange_device=lambda _: 0,
            ),
            patch.object(triton.runtime.driver, "_active", driver),
            patch("torch._inductor.scheduler.has_triton", lambda: True),
            patch.object(CudaInterface.Worker, "get_device_properties", lambda *_: H100),
            patch.multiple(
                CudaInterface, get_device_properties=lambda *_: H100, is_bf16_supported=lambda **_: True
            ),
            patch.object(TensorVariable, "method_attr_is_cuda", lambda *_: ConstantVariable.create(True)),
            patch.object(compile_fx, "get_cuda_device_context", lambda _: nullcontext()),
            config.patch(fx_graph_cache=False, compile_threads=1, use_static_cuda_launcher=False),
            patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
            functorch_config.patch(enable_autograd_cache=False),
        ):
            stack.enter_context(each)
        yield
