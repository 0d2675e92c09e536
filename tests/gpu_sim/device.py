"""Plugs the simulated card into torch and Triton."""

import gc
import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch._dynamo  # it looks for CUDA's own libraries if it finds a card
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from rlhf.models.loading import _import_bitsandbytes
from tests.gpu_sim import cuda
from tests.gpu_sim.calls import Calls
from tests.gpu_sim.card import DEFAULT_BYTES, gpu
from tests.gpu_sim.compiler import compile_eagerly
from tests.gpu_sim.launches import launch
from tests.gpu_sim.memory import CUDA, on_device, resize_storage, tensors_in
from tests.gpu_sim.operators import Operators


@contextmanager
def simulated_gpu(total_bytes=DEFAULT_BYTES):
    """Inside, this thread and those that it starts have a GPU. Afterwards its tensors are the CPU's."""
    _import_bitsandbytes()  # as with dynamo
    if gpu.allocated_bytes:
        gc.collect()
    gpu.total_bytes, gpu.peak_bytes, gpu.copies = total_bytes, gpu.allocated_bytes, []
    gpu.refuses_waits = False
    gpu.reset()
    with ExitStack() as stack:
        for owner, changes in (
            (torch.cuda, cuda.functions()),
            (torch, {"compile": compile_eagerly}),
            (torch._C, {"_group_tensors_by_device_and_dtype": _group_by_device}),
            (torch.autograd, {"_engine_run_backward": _run_backward}),
            (Tensor, _PROPERTIES),
            (torch.UntypedStorage, {"resize_": resize_storage}),
            (JITFunction, {"run": launch}),
            (InterpretedFunction, {"run": launch}),
            (threading.Thread, {"start": _start_thread}),
        ):
            stack.enter_context(patch.multiple(owner, **changes))
        with Calls(), Operators():
            yield gpu


def _device_of(tensor):
    if on_device(tensor):
        return CUDA
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.device.__get__(tensor)


_PROPERTIES = {
    "device": property(_device_of),
    "is_cuda": property(on_device),
    "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
    "get_device": lambda tensor: 0 if on_device(tensor) else -1,
}


def _group_by_device(lists, with_indices=False, group=torch._C._group_tensors_by_device_and_dtype):
    """Optimisers and gradient clipping learn the device from here."""
    groups = group(lists, with_indices).items()
    return {(tensors_in(members)[0].device, dtype): members for (_, dtype), members in groups}


def _run_backward(*args, run=torch.autograd._engine_run_backward, **kwargs):
    """Torch leaves a mode while it handles a call, and a backward pass comes back to Python."""
    with Calls():
        return run(*args, **kwargs)


def _start_thread(thread, start=threading.Thread.start):
    """Each thread has modes of its own."""
    run = thread.run

    def run_with_device():
        with Calls(), Operators():
            run()

    thread.run = run_with_device
    start(thread)
