"""How a learner and a generator's ranks reach each other, and the probe that each link starts with.

NCCL cannot send within one GPU, so processes on the same one share a bucket's memory, by CUDA IPC.
"""

import base64
import os
import pickle
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from rlhf.errors import RunError

Result = TypeVar("Result")
PATIENCE_SECONDS = 60  # for joining, and for one bucket once both ends are ready
_DEVICE_ARGUMENT = 6  # of torch's rebuild_cuda_tensor


class LinkFailed(RunError):
    """A direct route for the weights did not pass its probe."""


@dataclass(frozen=True)
class Link:
    """An invitation to a generator: a broadcast group to join, or probes in shared memory to open."""

    address: str = ""
    port: int = 0
    file: str = ""  # where they meet in place of that port, if all are on one machine
    size: int = 0  # the sender and the replica's ranks
    seconds: float = 0  # the longest that a bucket waits for its receivers
    probes: dict[str, str] = field(default_factory=dict)  # a handle, by device

    @property
    def name(self) -> str:
        return self.file or f"{self.address}:{self.port}"


def node_address() -> str:
    """The address by which other nodes know this one. A Ray worker is told it."""
    return os.environ.get("RLHF_NODE_ADDRESS", "127.0.0.1")


def device_name(device: torch.device) -> str:
    """A name that is the same in every process, however each numbers its devices."""
    return (
        str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()
    )


def probe_values(device: torch.device) -> Tensor:
    """What a new link carries first."""
    return torch.arange(256, device=device).to(torch.uint8)


def share(flat: Tensor) -> str:
    """A handle for one other process. Torch keeps the memory until that process has let go of it."""
    return base64.b64encode(ForkingPickler.dumps(reduce_tensor(flat))).decode()


def open_shared(handle: str, device: torch.device) -> Tensor:
    """The memory behind a handle that a learner of this run made."""
    rebuild, given = pickle.loads(base64.b64decode(handle))
    arguments = list(given)
    if device.type == "cuda":
        arguments[_DEVICE_ARGUMENT] = device.index or 0
    return rebuild(*arguments)


def check_probe(probe: Tensor) -> None:
    """Raises unless it arrived as it was sent."""
    if not torch.equal(probe, probe_values(probe.device)):
        raise LinkFailed("the probe arrived with other values")


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Runs the work on a thread that nobody has to wait for, since a collective cannot be interrupted."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
