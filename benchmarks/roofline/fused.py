"""Prices the calls that are one kernel on a GPU, or a few, and many operations anywhere else."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.roofline import prices
from benchmarks.roofline.device import Device, signature, tensors_in, values
from benchmarks.roofline.inductor import Lowering
from benchmarks.roofline.kernels import has_vocabulary, sdpa_flops, size
from benchmarks.roofline.prices import Kernel

_BACKWARD_FLOPS = 2.5  # attention's backward pass makes five products where its forward pass makes two


class _OneKernel(torch.autograd.Function):
    """One kernel each way, whose result has the shape of its first input."""

    @staticmethod
    def forward(
        ctx: Any, device: Device, kernels: tuple[Kernel, Kernel], host: float, *inputs: Tensor
    ) -> Tensor:
        device.launch(kernels[0], host)
        ctx.launch = partial(device.launch, kernels[1], host)
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        ctx.launch()
        return None, None, None, *map(torch.empty_like, ctx.saved_tensors)


def rms_norm(device: Device, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
    if device.is_fusing:
        return torch.empty_like(inputs)
    kernels = [Kernel("eager, elementwise", "rms_norm", passes * size([inputs])) for passes in (2, 3)]
    return _OneKernel.apply(device, kernels, prices.LAUNCH_SECONDS, inputs)


def sdpa(device: Device, query: Tensor, key: Tensor, value: Tensor, *bias: Any, **_: Any) -> Tensor:
    moved = size([query, query, key, value, *tensors_in(bias)])
    kernels = _attention("sdpa", moved, sdpa_flops(query, key), prices.ATTENTION_FLOPS)
    return _OneKernel.apply(device, kernels, prices.LAUNCH_SECONDS, query, key, value)


def compile_for(
    device: Device, function: Callable[..., Any], dynamic: bool | None, **_: Any
) -> Callable[..., Any]:
    """Stands in for `torch.compile`."""
    return partial(_flex, device) if function is flex_attention else _Compiled(device, function, dynamic)


def _flex(
    device: Device, query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask, **_: Any
) -> Tensor:
    """Every tile that the mask does not skip is computed whole."""
    with device.unseen():
        counts = tensors_in([block_mask.kv_num_blocks, block_mask.full_kv_num_blocks])
        pairs = (
            sum(int(values(each).sum()) for each in counts)
            * block_mask.BLOCK_SIZE[0]
            * block_mask.BLOCK_SIZE[1]
        )
    flops = 4 * pairs * query.shape[1] * query.shape[3]
    kernels = _attention("FlexAttention", size([query, query, key, value]), flops, prices.FLEX_FLOPS)
    host = prices.COMPILED_CALL_SECONDS + prices.LAUNCH_SECONDS
    return _OneKernel.apply(device, kernels, host, query, key, value)


def _attention(name: str, moved: int, flops: float, rate: float) -> tuple[Kernel, Kernel]:
    backward = Kernel("attention", f"{name}, backward", 3 * moved, _BACKWARD_FLOPS * flops, rate)
    return Kernel("attention", name, moved, flops, rate), backward


class _Compiled:
    """Launches the kernels that Inductor generates. The function itself runs only for its results' shapes."""

    def __init__(self, device: Device, function: Callable[..., Any], dynamic: bool | None) -> None:
        self._device, self._function, self._known = device, function, dict[object, list[int]]()
        self._lowering = device.lowerings[function.__name__] = Lowering(function, dynamic)

    def __call__(self, *args: Any) -> Any:
        device, inputs = self._device, tensors_in(args)
        with patch.object(device, "is_fusing", True):
            result = self._function(*args)
        with device.unseen():
            if (key := (signature(args), torch.is_inference_mode_enabled())) not in self._known:
                self._known[key] = self._lowering.moved_bytes(*args)
            made = {id(each.untyped_storage()): each for each in tensors_in([result])}
            for place in made.keys() - {id(each.untyped_storage()) for each in inputs}:
                device.count_memory(made[place])
            kind = "compiled, on logits" if has_vocabulary(inputs) else "compiled, elementwise"
        for number, moved in enumerate(self._known[key]):
            host = prices.LAUNCH_SECONDS + (0 if number else prices.COMPILED_CALL_SECONDS)
            device.launch(Kernel(kind, self._function.__name__, moved), host)
        return result


def launch_triton(device: Device, kernel: Any, *args: Any, **kwargs: Any) -> None:
    """Stands in for the launch of one of the product's own Triton kernels."""
    given, name = dict(zip(kernel.arg_names, args, strict=False)) | kwargs, kernel.fn.__name__
    if name == "write_cache":
        moved = 2 * size([given["key"], given["value"]])
        device.launch(Kernel("gathers and scatters", name, moved), prices.TRITON_LAUNCH_SECONDS)
    elif name == "attend_to_cache":
        device.launch(partial(_attend_to_cache, given), prices.TRITON_LAUNCH_SECONDS)
    else:
        raise NotImplementedError(f"The Triton kernel {name} has no price.")


def _attend_to_cache(given: dict[str, Any]) -> Kernel:
    """Each tile reads its keys and values from memory, even those of a prompt that other tiles read too."""
    _, count, first_depth, _ = values(given["tiles"]).numpy()
    keys = np.minimum(first_depth + count, given["window"] + count - 1)
    rows = count * given["GROUP"] + -(count * given["GROUP"]) % given["BLOCK_ROWS"]
    width = given["KV_HEADS"] * (given["KEY_DIM"] + given["VALUE_DIM"])
    moved = size([given["query"], given["output"]]) + keys.sum() * width * given["query"].element_size()
    flops = 2 * width * (rows * keys).sum()
    return Kernel("attention", "attend_to_cache", int(moved), int(flops), prices.ATTENTION_FLOPS)
