"""The KV cache's tensors, with a row per slot. Each is made at its first write, when its shape is known."""

import torch
from torch import Tensor

from rlhf.device import to_device
from rlhf.models.allocator import outside_heap
from rlhf.models.attention.interface import AttentionLayer


class SlotStore:
    """Holds each layer's keys and values, and the final hidden states."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tensors: dict[str, Tensor] = {}

    def write(self, name: str, slots: Tensor, rows: Tensor) -> Tensor:
        """Writes rows into the named tensor, and returns the whole of it."""
        return self._tensor(name, rows).index_put_((slots,), rows)

    def write_layer(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns all of that layer's keys and values."""
        return self.write(f"keys {layer}", slots, key), self.write(f"values {layer}", slots, value)

    def read_layer(self, layer: AttentionLayer, *_: Tensor) -> tuple[Tensor, Tensor]:
        """All of that layer's keys and values."""
        return self.tensors[f"keys {layer.index}"], self.tensors[f"values {layer.index}"]

    def _tensor(self, name: str, rows: Tensor) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = outside_heap(rows, self.capacity, *rows.shape[1:])
        return self.tensors[name]


class AddressedStore(SlotStore):
    """Also keeps its tensors' addresses on the device, in a table that stays put when they are freed."""

    def __init__(self, capacity: int, layers: int, device: torch.device) -> None:
        super().__init__(capacity)
        self._addresses = torch.zeros(layers, 2, dtype=torch.int64, device=device)

    def addresses(self, layer: int, key: Tensor, value: Tensor) -> Tensor:
        """Of that layer's keys and values, whose rows are shaped like these."""
        if f"keys {layer}" not in self.tensors:
            made = self._tensor(f"keys {layer}", key), self._tensor(f"values {layer}", value)
            self._addresses[layer].copy_(to_device([each.data_ptr() for each in made], key.device))
        return self._addresses[layer]
