"""A generator rank's end of a direct weight sync."""

from collections import deque
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from rlhf.errors import Unsound, describe
from rlhf.models.transfer import links, packing
from rlhf.models.transfer.channel import Channel
from rlhf.models.transfer.links import Link, LinkFailed
from rlhf.models.transfer.packing import Manifest


class Receiver:
    """Takes each bucket from a broadcast or from shared memory, and checks it on the device."""

    def __init__(self, device: torch.device, reuses_memory: bool) -> None:
        """With `reuses_memory`, a bucket's tensors last only until the next bucket is yielded."""
        self._device, self._reuses_memory = device, reuses_memory
        self._channel: Channel | None = None
        self._buffers = deque[Tensor](maxlen=2)
        self._waiting: tuple[Tensor, Manifest] | None = None  # received, and not yet loaded

    def connect(self, link: Link, rank: int = 0) -> str:
        """Probes the link, and returns the name by which the learners know this receiver."""
        try:
            if link.probes:
                return self._open_probe(link.probes)
            joining = links.in_background(partial(Channel, link, 1 + rank, self._device))
            self._channel = joining.result(links.PATIENCE_SECONDS)
        except TimeoutError:
            raise LinkFailed(f"no broadcast came from {link.name} in {links.PATIENCE_SECONDS} s") from None
        except RuntimeError as error:
            raise LinkFailed(describe(error)) from None
        return link.name

    def receive(self, manifest: Manifest, is_last: bool) -> Iterator[dict[str, Tensor]]:
        """Yields weights to load. A broadcast's come one call late, while the next bucket is arriving."""
        if manifest.handles:
            handle = manifest.handles[links.device_name(self._device)]
            yield _checked(links.open_shared(handle, self._device), manifest)
            return
        assert self._channel is not None
        arriving = self._channel.ask(flat := self._room_for(packing.packed_bytes(manifest.layout)))
        if self._waiting is not None:
            yield _checked(*self._waiting)
        self._channel.finish(arriving)
        self._waiting = None if is_last else (flat, manifest)
        if is_last:
            yield _checked(flat, manifest)

    def _open_probe(self, probes: dict[str, str]) -> str:
        if (name := links.device_name(self._device)) not in probes:
            raise LinkFailed("a generator is on a GPU that holds none of the policy's learners")
        links.check_probe(links.open_shared(probes[name], self._device))
        return name

    def _room_for(self, size: int) -> Tensor:
        if len(self._buffers) == self._buffers.maxlen and len(self._buffers[0]) >= size:
            self._buffers.rotate()
            return self._buffers[-1][:size]
        flat = torch.empty(size, dtype=torch.uint8, device=self._device)
        if self._reuses_memory:
            self._buffers.append(flat)
        return flat


def _checked(flat: Tensor, manifest: Manifest) -> dict[str, Tensor]:
    if packing.checksum(flat) != manifest.checksum:
        raise Unsound("A bucket of weights was damaged on its way, or the learners' weights differ.")
    return packing.unpack(flat, manifest.layout)
