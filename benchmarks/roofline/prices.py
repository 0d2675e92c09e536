"""What work is taken to cost on an H100, and the two clocks that add it up. Nothing here is measured."""

from collections import Counter, deque
from dataclasses import dataclass, field
from functools import cached_property

MEMORY_BYTES = 79 * 2**30
RATED_FLOPS = 989e12  # dense bf16, which utilisation is measured against
BYTES_PER_SECOND = 2.6e12
HOST_BYTES_PER_SECOND = 25e9
MATMUL_FLOPS = 650e12
UNALIGNED_MATMUL_FLOPS = MATMUL_FLOPS / 4  # cuBLAS's fast kernels need rows that are multiples of 16 bytes
FP32_MATMUL_FLOPS = 50e12
FLEX_FLOPS = 250e12
ATTENTION_FLOPS = 130e12  # of any other attention kernel, counting the padding of its tiles
KERNEL_SECONDS = 2.5e-6  # the least that a kernel takes, in a graph or not

# The host's time. Each includes the views and the Python that usually surround such a call.
LAUNCH_SECONDS = 10e-6  # an eager kernel, or a graph's replay
TRITON_LAUNCH_SECONDS = 30e-6
COMPILED_CALL_SECONDS = 50e-6  # a compiled function's guards and wrappers, on top of its launches
WAIT_SECONDS = 20e-6  # once the device has finished
CAPTURE_SECONDS = 10e-3  # for each graph, on top of the launches that it records
QUEUE_LENGTH = 1024  # launches by which the host can be ahead


@dataclass(frozen=True)
class Kernel:
    """One kernel's work."""

    kind: str
    name: str
    moved_bytes: float
    flops: float = 0
    flops_per_second: float = MATMUL_FLOPS

    @cached_property
    def seconds(self) -> float:
        return max(KERNEL_SECONDS, self.moved_bytes / BYTES_PER_SECOND, self.flops / self.flops_per_second)


@dataclass
class Bill:
    """The count and the seconds of some kernels, by kind and name."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    seconds: dict[tuple[str, str], float] = field(default_factory=dict)

    def add(self, kernel: Kernel, times: int = 1) -> None:
        key = kernel.kind, kernel.name
        self.counts[key] += times
        self.seconds[key] = self.seconds.get(key, 0) + times * kernel.seconds

    def extend(self, other: "Bill") -> None:
        self.counts.update(other.counts)
        for key, seconds in other.seconds.items():
            self.seconds[key] = self.seconds.get(key, 0) + seconds


@dataclass
class Timeline:
    """The host queues kernels and the device runs them in order, so each may have to wait for the other."""

    bill: Bill = field(default_factory=Bill)
    host: float = 0
    device: float = 0
    waits: int = 0
    replays: int = 0
    captures: int = 0
    _queue: deque[float] = field(default_factory=lambda: deque([0.0], QUEUE_LENGTH))

    @property
    def seconds(self) -> float:
        return max(self.host, self.device)

    def launch(self, kernel: Kernel, host_seconds: float) -> None:
        self.bill.add(kernel)
        self._enqueue(kernel.seconds, host_seconds)

    def replay(self, graph: Bill) -> None:
        self.replays += 1
        self.bill.extend(graph)
        self._enqueue(sum(graph.seconds.values()), LAUNCH_SECONDS)

    def wait(self, until: float | None = None) -> None:
        """For all the queued work, or for the device's clock to reach `until`."""
        self.waits += 1
        self.host = max(self.host, self.device if until is None else until) + WAIT_SECONDS

    def _enqueue(self, device_seconds: float, host_seconds: float) -> None:
        self.host = max(self.host, self._queue[0]) + host_seconds
        self.device = max(self.device, self.host) + device_seconds
        self._queue.append(self.device)
