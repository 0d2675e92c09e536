"""A generator rank's end of a direct weight sync."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.errors import Unsound, describe
from rlhf.models.transfer import links, packing
from rlhf.models.transfer.links import Link, LinkFailed
from rlhf.models.transfer.packing import Manifest


class Receiver:
    """Takes each bucket from a broadcast or from shared memory, and checks it on the device."""

    def __init__(self, device: torch.device, reuses_memory: bool) -> None:
        """With `reuses_memory`, a bucket's tensors last only until the next one is received."""
        self._device, self._reuses_memory = device, reuses_memory
        self._group: Any = None
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def connect(self, link: Link, rank: int = 0) -> str:
        """Probes the link, and returns the name by which the learners know this receiver."""
        try:
            if link.probes:
                return self._open_probe(link.probes)
            joining = links.in_background(partial(links.join, link, 1 + rank, self._device))
            self._group = joining.result(links.JOIN_SECONDS)
        except TimeoutError:
            raise LinkFailed(f"no broadcast came from {link.name} in {links.JOIN_SECONDS} s") from None
        except LinkFailed:
            raise
        except RuntimeError as error:
            raise LinkFailed(describe(error)) from None
        return link.name

    def receive(self, manifest: Manifest) -> dict[str, Tensor]:
        """Waits for the bucket that the manifest describes."""
        if manifest.handles:
            flat = links.open_shared(manifest.handles[links.device_name(self._device)], self._device)
        else:
            flat = self._room_for(packing.packed_bytes(manifest.layout))
            links.broadcast(self._group, flat).wait()
        if packing.checksum(flat) != manifest.checksum:
            raise Unsound("A bucket of weights was damaged on its way, or the learners' weights differ.")
        return packing.unpack(flat, manifest.layout)

    def _open_probe(self, probes: dict[str, str]) -> str:
        if (name := links.device_name(self._device)) not in probes:
            raise LinkFailed("a generator is on a GPU that holds none of the policy's learners")
        links.check_probe(links.open_shared(probes[name], self._device))
        return name

    def _room_for(self, size: int) -> Tensor:
        if self._reuses_memory and len(self._buffer) >= size:
            return self._buffer[:size]
        flat = torch.empty(size, dtype=torch.uint8, device=self._device)
        if self._reuses_memory:
            self._buffer = flat
        return flat
