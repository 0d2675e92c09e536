"""The learner's end of a direct weight sync."""

import socket
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

import torch
from torch import Tensor

from rlhf.errors import describe
from rlhf.models.transfer import links, packing
from rlhf.models.transfer.channel import Channel
from rlhf.models.transfer.links import Link, LinkFailed
from rlhf.models.transfer.packing import Manifest

_SETTLING_SECONDS = 0.05  # a sender may learn of a bucket's arrival just after its receiver does


@dataclass
class _Route:
    joined: Future[Channel]
    idle: Future[Channel]  # done once its last bucket has arrived


class Sender:
    """Packs each bucket once on the learner's device, and sends it while the next is gathered."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._routes: dict[str, _Route] = {}  # by the link's name
        self._sent = deque[tuple[Tensor, list[Future[Channel]]]](maxlen=2)  # a buffer, and its broadcasts
        self._has_shared = False

    def invite(self, ranks: int, seconds: float, folder: str = "") -> Link:
        """Opens a broadcast group for a replica of so many ranks, and returns before they have joined.

        They meet in the folder, if they all see one, and otherwise at a port of this node.
        """
        link, listener = Link(size=1 + ranks, seconds=seconds), None
        if folder:
            link = replace(link, file=f"{folder}/{uuid4().hex}")
        else:
            address = links.node_address()
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, 0), family=family)
            link = replace(link, address=address, port=listener.getsockname()[1])
        joining = links.in_background(partial(Channel, link, 0, self._device, listener))
        self._routes[link.name] = _Route(joining, joining)
        return link

    def offer_memory(self) -> dict[str, str]:
        """A probe in shared memory, under the name of this device."""
        try:
            return {links.device_name(self._device): links.share(links.probe_values(self._device))}
        except RuntimeError as error:
            raise LinkFailed(describe(error)) from None

    def drop(self, names: Collection[str]) -> None:
        """Gives up the buckets that still wait for a lost replica."""
        for name in self._routes.keys() & names:
            if (joining := self._routes.pop(name).joined).done() and joining.exception() is None:
                joining.result().is_open = False

    def free_shared(self) -> None:
        """Frees the buckets that generators have let go of, which torch would keep until the next."""
        if self._has_shared and self._device.type == "cuda":
            torch.cuda.ipc_collect()

    def serves(self, receivers: Collection[str]) -> bool:
        """Whether any of them gets its weights from this rank."""
        return any(each in self._routes or each == links.device_name(self._device) for each in receivers)

    def send(self, tensors: Mapping[str, Tensor], receivers: Collection[str]) -> Manifest:
        """Returns once they are copied, so they may change while they are on their way."""
        layout, device = packing.layout_of(tensors), links.device_name(self._device)
        size = packing.packed_bytes(layout)
        buffer = self._buffer(size)
        packing.pack(tensors, flat := buffer[:size])
        checksum = packing.checksum(flat)
        if device in receivers:
            self._has_shared = True
            return Manifest(layout, checksum, {device: links.share(flat)})
        routes = [self._routes[name] for name in self._routes.keys() & receivers]
        for route in routes:
            route.idle = links.in_background(partial(_send_next, route.idle, flat))
        if self._device.type == "cpu":
            self._sent.append((buffer, [route.idle for route in routes]))
        return Manifest(layout, checksum)

    def _buffer(self, size: int) -> Tensor:
        """The bucket before the last has arrived by now. On a CPU, fresh memory costs more than a copy."""
        if len(self._sent) == self._sent.maxlen:
            buffer, broadcasts = self._sent.popleft()
            if len(buffer) >= size and not wait(broadcasts, _SETTLING_SECONDS).not_done:
                return buffer
            del buffer, broadcasts
        return torch.empty(size, dtype=torch.uint8, device=self._device)


def _send_next(idle: Future[Channel], flat: Tensor) -> Channel:
    """A failure shows at the receiver, which is then replaced."""
    (channel := idle.result()).send(flat)
    return channel
