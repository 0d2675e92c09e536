"""The cache's tensors, with one row per slot. Each is made at its first write, when its shape is known."""

from torch import Tensor


class SlotStore:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.tensors: dict[str, Tensor] = {}

    def write(self, name: str, slots: Tensor, rows: Tensor) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = rows.new_empty(self._capacity, *rows.shape[1:])
        return self.tensors[name].index_put_((slots,), rows)

    def write_layer(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns all of that layer's keys and values."""
        return self.write(f"keys {layer}", slots, key), self.write(f"values {layer}", slots, value)
