"""The simulated card: its memory, its queue of copies, and the counters that tests read."""

import sys
import sysconfig
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

DEFAULT_BYTES = 2**31  # transformers leaves 1.2 GiB of a card alone, and cannot load on less
_HERE = Path(__file__).parent
_ROOT = f"{_HERE.parents[1]}/"
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
_SIMULATOR = {str(file) for file in _HERE.glob("*.py") if not file.name.startswith("test_")}


class ThreadState(threading.local):
    graph = None  # the one that is being captured
    compiled = None  # the name of the compiled function that is running
    allocates_on = "host"  # where a tensor goes that is made from no other

    @contextmanager
    def set(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)


class Card:
    """What the fixture `gpu` gives. Set `total_bytes` for a card of another size."""

    def __init__(self):
        self.total_bytes = DEFAULT_BYTES
        self.refuses_waits = False
        self.allocated_bytes = self.peak_bytes = 0
        self.allocations = {}  # address: bytes
        self.copies = []  # those that were queued without a wait, and may not have happened yet
        self.reset()

    def reset(self):
        """Starts the counts again."""
        self.waits = Counter()  # by kind and source line, such as "read rlhf/models/head.py:40"
        self.kernel_names = Counter()  # launched or replayed; a copy to or from the host is no kernel
        self.replayed_kernels = self.captures = self.replays = 0
        self.bytes_to_host = self.bytes_to_device = self.pinned_allocations = 0

    @property
    def kernels(self):
        return self.kernel_names.total()

    def count_kernel(self, name):
        if thread.compiled is None:
            (thread.graph or self).kernel_names[name] += 1

    def wait(self, kind, copies=None):
        """The host stops until the card has done all its work, or at least these copies."""
        refuse_if_recorded(f"A host wait ({kind})")
        if self.refuses_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation, at {_source_line()}")
        self.waits[f"{kind} {_source_line()}"] += 1
        self.finish(self.copies if copies is None else copies)

    def finish(self, copies):
        due = [copy for copy in self.copies if copy in copies]
        self.copies = [copy for copy in self.copies if copy not in due]
        for copy in due:
            copy.finish()

    def reserve(self, size):
        if self.allocated_bytes + size > self.total_bytes:
            free = self.total_bytes - self.allocated_bytes
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes of {free}.")
        self.allocated_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def summary(self):
        lines = [
            f"{self.kernels} kernels ({self.replayed_kernels} replayed), {self.captures} captures, "
            f"{self.replays} replays, {self.bytes_to_host} bytes to the host, "
            f"{self.peak_bytes} bytes at the peak, {self.waits.total()} host waits"
        ]
        return "\n".join(lines + [f"{count:7} {site}" for site, count in self.waits.most_common(20)])


def refuse_if_recorded(what):
    if thread.graph is not None:
        raise RuntimeError(f"{what} is not permitted while a graph is captured, at {_source_line()}.")
    if thread.compiled is not None:
        raise RuntimeError(f"{what} would break the graph of {thread.compiled}, at {_source_line()}.")


def _source_line():
    """The innermost caller that is neither a library nor the simulator."""
    frame = sys._getframe()
    while frame.f_back and (
        (file := frame.f_code.co_filename) in _SIMULATOR or file.startswith((*_LIBRARIES, "<"))
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(_ROOT)}:{frame.f_lineno}"


gpu, thread = Card(), ThreadState()
