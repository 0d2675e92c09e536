"""The learner's end of a direct weight sync."""

import socket
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.errors import describe
from rlhf.models.transfer import links, packing
from rlhf.models.transfer.links import Link, LinkFailed
from rlhf.models.transfer.packing import Manifest


class Sender:
    """Packs each bucket once on the learner's device, and sends it while the next is gathered."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._groups: dict[str, Future[Any]] = {}  # by the link's name
        self._sent = deque[tuple[Tensor, list[Any]]](maxlen=2)  # a buffer, and its broadcasts

    def invite(self, ranks: int, seconds: float) -> Link:
        """Opens a broadcast group for a replica of so many ranks, and returns before they have joined."""
        address = links.node_address()
        listener = socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
        link = Link(address, listener.getsockname()[1], 1 + ranks, seconds)
        self._groups[link.name] = links.in_background(partial(links.join, link, 0, self._device, listener))
        return link

    def offer_memory(self) -> dict[str, str]:
        """A probe in shared memory, under the name of this device."""
        try:
            return {links.device_name(self._device): links.share(links.probe_values(self._device))}
        except RuntimeError as error:
            raise LinkFailed(describe(error)) from None

    def drop(self, names: Collection[str]) -> None:
        """Ends the groups of a lost replica. NCCL would wait for it, and then end this process."""
        for name in self._groups.keys() & names:
            links.in_background(partial(lambda group: group.result().abort(), self._groups.pop(name)))

    def serves(self, receivers: Collection[str]) -> bool:
        """Whether any of them gets its weights from this rank."""
        return any(each in self._groups or each == links.device_name(self._device) for each in receivers)

    def send(self, tensors: Mapping[str, Tensor], receivers: Collection[str]) -> Manifest:
        """Returns once they are copied, so they may change while they are on their way."""
        layout, device = packing.layout_of(tensors), links.device_name(self._device)
        size = packing.packed_bytes(layout)
        buffer = self._buffer(size)
        packing.pack(tensors, flat := buffer[:size])
        if device in receivers:
            return Manifest(layout, packing.checksum(flat), {device: links.share(flat)})
        groups = [self._groups[name].result(links.JOIN_SECONDS) for name in receivers if name in self._groups]
        self._sent.append((buffer, [links.broadcast(group, flat) for group in groups]))
        return Manifest(layout, packing.checksum(flat))

    def _buffer(self, size: int) -> Tensor:
        """The bucket before the last has arrived by now. On a CPU, fresh memory costs more than a copy."""
        if len(self._sent) == self._sent.maxlen:
            buffer, broadcasts = self._sent.popleft()
            if len(buffer) >= size and all(each.is_completed() for each in broadcasts):
                return buffer
            del buffer, broadcasts
        return torch.empty(size, dtype=torch.uint8, device=self._device)
