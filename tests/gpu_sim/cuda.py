"""What `torch.cuda` offers, for one simulated H100 of any size."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.gpu_sim.card import gpu, refuse_if_recorded, thread
from tests.gpu_sim.graphs import Graph, capture
from tests.gpu_sim.memory import CUDA

NAME = "Simulated NVIDIA H100"


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._copies, self._time = [], None

    def record(self, stream=None):
        self._copies, self._time = list(gpu.copies), time.perf_counter()

    def synchronize(self):
        gpu.wait("synchronize", self._copies)

    def query(self):
        refuse_if_recorded("Asking about an event")
        gpu.finish(self._copies)
        return True

    def wait(self, stream=None):
        """All streams are one, so there is nothing to wait for."""

    def elapsed_time(self, later):
        return 1000 * (later._time - self._time)


class Stream(nullcontext):
    device, cuda_stream = CUDA, 0

    def __init__(self, device=None, priority=0):
        super().__init__(self)

    def synchronize(self):
        gpu.wait("synchronize")

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def wait_stream(self, other):
        """All streams are one, so there is nothing to wait for."""

    wait_event = wait_stream


def _properties(device=None):
    return SimpleNamespace(
        name=NAME,
        uuid="simulated-0",
        major=9,
        minor=0,
        total_memory=gpu.total_bytes,
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def _reset_peak(device=None):
    gpu.peak_bytes = gpu.allocated_bytes


def _set_sync_debug_mode(mode):
    gpu.refuses_waits = mode in ("error", 2)


def _constant(value):
    return lambda *args, **kwargs: value


def functions():
    """By their names in `torch.cuda`. The allocator caches nothing, so what is reserved is allocated."""
    stream = Stream()
    return {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _constant(True)),
        **dict.fromkeys(("init", "set_device", "set_stream", "empty_cache", "ipc_collect"), _constant(None)),
        **dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state"), _constant(None)),
        **dict.fromkeys(("current_stream", "default_stream"), _constant(stream)),
        **dict.fromkeys(("stream", "device"), nullcontext),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: gpu.allocated_bytes),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda device=None: gpu.peak_bytes),
        "reset_peak_memory_stats": _reset_peak,
        "mem_get_info": lambda device=None: (gpu.total_bytes - gpu.allocated_bytes, gpu.total_bytes),
        "device_count": _constant(1),
        "current_device": _constant(0),
        "get_device_properties": _properties,
        "get_device_name": _constant(NAME),
        "get_device_capability": _constant((9, 0)),
        "get_rng_state": lambda device=None: torch.get_rng_state(),  # the device draws from the CPU's stream
        "synchronize": lambda device=None: gpu.wait("synchronize"),
        "get_sync_debug_mode": lambda: 2 * gpu.refuses_waits,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "Event": Event,
        "Stream": Stream,
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": _constant((0, 1)),
        "is_current_stream_capturing": lambda: thread.graph is not None,
    }
