"""A process group for broadcasts from one learner rank to one replica. A lost replica breaks no other.

On a GPU, a broadcast that nobody receives is a kernel that never ends, and it blocks the whole device.
So the sender starts one only when every receiver has said that it is ready, and both ends give it a deadline.
"""

import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from rlhf.models.transfer import links
from rlhf.models.transfer.links import PATIENCE_SECONDS, Link

_POLL_SECONDS = 0.001


class Channel:
    """One end of a broadcast link. Making it blocks until a probe has come through."""

    def __init__(
        self, link: Link, rank: int, device: torch.device, listener: socket.socket | None = None
    ) -> None:
        """The sender is rank 0, and has the listener."""
        self._link, self._device, self._count, self.is_open = link, device, 0, True
        descriptor, patience = listener.detach() if listener else None, timedelta(seconds=PATIENCE_SECONDS)
        self._store: distributed.Store
        if link.file:  # torch's TCPStore would ask DNS for the name of the loopback address
            self._store = distributed.FileStore(link.file)
            self._store.set_timeout(patience)
        else:
            place = link.address, link.port, link.size, rank == 0
            self._store = distributed.TCPStore(*place, patience, master_listen_fd=descriptor)
        self._store.add("ready", 0)
        backend: Any
        if device.type == "cuda":
            backend = distributed.ProcessGroupNCCL
            options = backend.Options()
        else:
            backend = distributed.ProcessGroupGloo
            options = backend._Options()
            options._devices = [backend.create_device(hostname=links.node_address())]
        options._timeout = 2 * patience  # NCCL's own deadline ends the process, so ours comes first
        self._group = backend(self._store, rank, link.size, options)
        probe = links.probe_values(device) * (rank == 0)
        self.finish(self._start(probe))
        links.check_probe(probe)

    def send(self, flat: Tensor) -> None:
        """Blocks until the receivers have asked for these bytes, and have them."""
        self._count += self._link.size - 1
        self._poll(lambda: int(self._store.get("ready")) >= self._count, self._link.seconds)
        self.finish(self._start(flat))

    def ask(self, flat: Tensor) -> Any:
        """Starts to receive the next bytes. `finish` waits for them."""
        self._store.add("ready", 1)
        return self._start(flat)

    def finish(self, broadcast: Any) -> None:
        """Waits for a broadcast, and ends the group if it does not come through."""
        self._poll(broadcast.is_completed, PATIENCE_SECONDS)
        broadcast.wait()  # it raises the error, if there was one

    def _start(self, flat: Tensor) -> Any:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device.index or 0)  # each thread has its own
        return self._group.broadcast([flat], distributed.BroadcastOptions())

    def _poll(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done():
            if not self.is_open or time.monotonic() > deadline:
                self._group.abort()
                raise TimeoutError(
                    f"A broadcast from {self._link.name} did not come through in {seconds:g} s."
                )
            time.sleep(_POLL_SECONDS)
