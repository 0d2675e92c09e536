"""Triton kernels on the simulated device. One that touches memory outside the card's tensors fails."""

from functools import partial
from unittest.mock import patch

import numpy as np
from triton.runtime.interpreter import interpreter_builder as builder

from tests.gpu_sim.card import gpu, thread
from tests.gpu_sim.interpreter import interpret
from tests.gpu_sim.memory import on_device, tensors_in, unsimulated


def launch(kernel, *args, grid, warmup, **kwargs):
    """Stands for `JITFunction.run`."""
    if not all(map(on_device, tensors_in(args, kwargs))):
        raise ValueError(
            f"A pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)"
        )
    gpu.count_kernel(kernel.__name__)
    if thread.graph is not None:
        thread.graph.record(partial(_run, kernel, grid), args, kwargs)
        return
    with unsimulated():
        _run(kernel, grid, args, kwargs)


def _run(kernel, grid, args, kwargs):
    starts, sizes = np.array([(0, 0), *sorted(gpu.allocations.copy().items())], np.uint64).T
    ends = starts + sizes

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if (addresses >= ends[starts.searchsorted(addresses, side="right") - 1]).any():
            raise RuntimeError(f"CUDA error: an illegal memory access was encountered in {kernel.__name__}")

    def checked_load(pointers, mask, *others, load=builder.create_masked_load, **options):
        check(pointers, mask)
        return load(pointers, mask, *others, **options)

    def checked_store(pointers, values, mask, *others, store=builder.create_masked_store):
        check(pointers, mask)
        return store(pointers, values, mask, *others)

    with patch.multiple(builder, create_masked_load=checked_load, create_masked_store=checked_store):
        interpret(kernel, grid, args, kwargs, in_lockstep=True)
