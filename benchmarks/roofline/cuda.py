"""Puts the device without memory where the product looks for a GPU: in torch, Triton and transformers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.roofline import prices
from benchmarks.roofline.device import META, Device, Graph
from benchmarks.roofline.fused import compile_for, launch_triton, rms_norm, sdpa
from benchmarks.roofline.inductor import H100
from rlhf.models.loading import _import_bitsandbytes

CUDA = torch.device("cuda", 0)


@contextmanager
def estimated_gpu() -> Iterator[Device]:
    """Inside, torch has one GPU, and a model is loaded onto it from its config alone."""
    _import_bitsandbytes()  # it would look for CUDA's libraries
    device, run_backward = Device(), torch.autograd._engine_run_backward
    real_device, group = (
        vars(torch._C.TensorBase)["device"].__get__,
        torch._C._group_tensors_by_device_and_dtype,
    )

    models = transformers.AutoModelForCausalLM
    build = models.from_config

    def is_cuda(tensor: Tensor) -> bool:
        return tensor.device.type == "cuda"

    def device_of(tensor: Tensor) -> torch.device:
        with torch._C.DisableTorchFunction():
            found = real_device(tensor)
        return CUDA if found == META and not device.is_busy else found

    def backward(*args: Any, **kwargs: Any) -> Any:
        with device.stopwatch, _Calls(device):  # the call that led here has switched it off
            return run_backward(*args, **kwargs)

    def grouped(*args: Any) -> Any:
        return {(CUDA if at == META else at, dtype): lists for (at, dtype), lists in group(*args).items()}

    def skeleton(*args: Any, **kwargs: Any) -> Any:
        with device.unseen(), META:
            return build(*args, **kwargs)

    calls: dict[str, Any] = _memory(device) | _streams(device)
    _forget_compiled_functions()
    with ExitStack() as stack:
        stack.callback(_forget_compiled_functions)
        for each in (
            patch.multiple(Tensor, device=property(device_of), is_cuda=property(is_cuda)),
            patch.multiple(torch.cuda, **calls),
            patch.object(torch.autograd, "_engine_run_backward", backward),
            patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped),
            patch.object(torch, "compile", partial(compile_for, device)),
            patch.multiple(models, from_pretrained=partial(_load, device), from_config=skeleton),
            patch("triton.JITFunction.run", lambda *args, **kwargs: launch_triton(device, *args, **kwargs)),
            patch("rlhf.models.fast_paths.fall_back", _refuse_fallback),
            _Calls(device),
            device,
        ):
            stack.enter_context(each)
        yield device


def _refuse_fallback(name: str, reason: str) -> None:
    """Every probe agrees on made-up values, so this is an error in the product or a gap in this device."""
    raise SystemExit(f"The product would run without {name}: {reason}")


def _forget_compiled_functions() -> None:
    """The product caches them, and each belongs to the device that it was compiled for."""
    torch._dynamo.reset()
    for name, module in list(sys.modules.items()):
        for each in vars(module).values() if name.startswith("rlhf.models.") else ():
            if hasattr(each, "cache_clear"):
                each.cache_clear()


class _Calls(TorchFunctionMode):
    """Turns `cuda` into `meta`, and takes the calls that torch would serve in another way on a GPU."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._device.stopwatch:
            return self._call(func, getattr(func, "__name__", ""), args, dict(kwargs or {}))

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = _as_meta(kwargs["device"])
        if name == "to":
            args = tuple(map(_as_meta, args))
        elif name == "pin_memory":
            return args[0]
        elif name == "tolist":
            return args[0].cpu().tolist()
        elif name == "new_tensor" and args[0].is_meta:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(META)
        elif name in ("tensor", "as_tensor") and kwargs.get("device") == META:
            return func(*args, **kwargs | {"device": None}).to(META)
        elif name in ("rms_norm", "scaled_dot_product_attention") and args[0].is_meta:
            return (rms_norm if name == "rms_norm" else sdpa)(self._device, *args, **kwargs)
        return func(*args, **kwargs)


def _as_meta(item: Any) -> Any:
    return META if isinstance(item, str | torch.device) and torch.device(item).type == "cuda" else item


def _load(device: Device, path: str, dtype: torch.dtype, **options: Any) -> Any:
    config = options.get("config") or transformers.AutoConfig.from_pretrained(path)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=options.get("attn_implementation")
    )
    for weight in model.parameters():
        device.count_memory(weight)
    return model.eval(), {"missing_keys": []}


def _memory(device: Device) -> dict[str, Callable[..., Any]]:
    return {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: H100.name,
        "get_device_capability": lambda *_: (H100.major, H100.minor),
        "get_device_properties": lambda *_: H100,
        "mem_get_info": lambda *_: (prices.MEMORY_BYTES - device.allocated, prices.MEMORY_BYTES),
        "memory_allocated": lambda *_: device.allocated,
        "memory_reserved": lambda *_: device.allocated,
        "max_memory_allocated": lambda *_: device.peak,
        "max_memory_reserved": lambda *_: device.peak,
        "reset_peak_memory_stats": lambda *_: setattr(device, "peak", device.allocated),
    }


def _streams(device: Device) -> dict[str, Callable[..., Any]]:
    """There is one stream, whatever the product asks for."""
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=device.wait)

    class CudaGraph(Graph):
        def replay(self) -> None:
            device.replay(self)

    @contextmanager
    def capture(graph: Graph, *_: Any, **__: Any) -> Iterator[None]:
        device.wait()
        device.timeline.captures += 1
        device.timeline.host += prices.CAPTURE_SECONDS
        with patch.object(device, "capturing", graph):
            yield

    return {
        "synchronize": lambda *_: device.wait(),
        "current_stream": lambda *_: stream,
        "Stream": lambda *_: stream,
        "stream": lambda _: nullcontext(),
        "is_current_stream_capturing": lambda: device.capturing is not None,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda _: None,
        "CUDAGraph": CudaGraph,
        "graph": capture,
        "graph_pool_handle": lambda: (0, 1),
    }
