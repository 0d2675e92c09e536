"""What workers measure of their own speed and memory, and the metrics that are made of it."""

import resource
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar
from weakref import WeakSet

import psutil
import torch

from rlhf.tracking.metrics import Metrics

_GIB = 2**30


@dataclass
class Usage:
    """One worker's work for one role, since its last report."""

    tokens: int = 0
    flops: float = 0
    seconds: float = 0  # spent on those tokens
    rated_flops: float | None = None  # the device's peak, per second
    gpu_bytes: int = 0  # the most that its process had allocated during the role's work
    host_bytes: int = 0  # the most that its process has ever held; only where the GPU's is not measured


class Meter:
    """Measures one role in one worker, from `start` to `stop`. It never waits for a GPU."""

    _running: ClassVar[WeakSet["Meter"]] = WeakSet()

    def __init__(self, device: torch.device, children: list[psutil.Process] | None = None) -> None:
        """The memory that `children` hold at a report counts as this process's."""
        self._on_gpu, self._children = device.type == "cuda", children or []
        self._usage, self._since = Usage(), 0.0

    def start(self) -> None:
        """Begins to count time and peak memory."""
        if self not in self._running:
            if self._on_gpu:
                self._note_peak()
                torch.cuda.reset_peak_memory_stats()
            self._running.add(self)
            self._since = time.perf_counter()

    def count(self, tokens: int, flops: float = 0) -> None:
        """Adds work, and the time since the start or the last count."""
        now, usage = time.perf_counter(), self._usage
        usage.tokens += tokens
        usage.flops += flops
        usage.seconds += now - self._since
        self._since = now

    def stop(self) -> None:
        """Ends the count that `start` began."""
        self._note_peak()
        self._running.discard(self)

    def report(self, rated_flops: float | None = None) -> Usage:
        """Hands over what was measured, and begins anew."""
        self._note_peak()
        usage, self._usage = self._usage, Usage()
        return replace(usage, rated_flops=rated_flops, host_bytes=0 if self._on_gpu else self._host_bytes())

    def _note_peak(self) -> None:
        """Torch keeps one peak for a process, so every role that is at work takes it before any resets it."""
        if self._on_gpu:
            peak = torch.cuda.max_memory_allocated()
            for meter in list(self._running):
                meter._usage.gpu_bytes = max(meter._usage.gpu_bytes, peak * meter._on_gpu)

    def _host_bytes(self) -> int:
        total = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        for child in self._children:
            with suppress(psutil.Error):
                total += child.memory_info().rss
        return total


def usage_metrics(role: str, workers: list[Usage]) -> Metrics:
    """A role's speed, as all its workers' work over the slowest one's time, and their highest memory."""
    seconds, rated = max(each.seconds for each in workers), [each.rated_flops or 0 for each in workers]
    found = {
        f"memory/{role}/gpu_gib": max(each.gpu_bytes for each in workers) / _GIB,
        f"memory/{role}/host_gib": max(each.host_bytes for each in workers) / _GIB,
    }
    if seconds:
        found[f"speed/{role}/tokens_per_second"] = sum(each.tokens for each in workers) / seconds
    if seconds and all(rated):
        found[f"speed/{role}/mfu"] = sum(each.flops for each in workers) / seconds / sum(rated)
    return {name: value for name, value in found.items() if value}
