"""Sums over the episodes or turns of a pass, whose actions lie one after the other in a single tensor."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rlhf.device import to_device


class Segments:
    """Consecutive runs of actions. With lengths 2 and 1, `sum` turns a b c into a+b c.

    Each run is laid out as a padded row. A scattered sum would add in another order each time on a GPU,
    and differences of a running sum would lose precision.
    """

    def __init__(self, lengths: ArrayLike, device: torch.device) -> None:
        self.lengths, self._device = np.asarray(lengths, np.int64), device
        self.starts = self.lengths.cumsum() - self.lengths
        self._shape = len(self.lengths), int(self.lengths.max(initial=0))

    def sum(self, values: Tensor) -> Tensor:
        """From [actions] to [segments]."""
        rows = values.new_zeros(self._shape).flatten().index_copy(0, self._places, values)
        return rows.view(self._shape).sum(1)

    def mean(self, values: Tensor) -> Tensor:
        """From [actions] to [segments]."""
        return self.sum(values) / to_device(self.lengths, self._device)

    def spread(self, values: Tensor) -> Tensor:
        """From [segments] to [actions]: each action takes its segment's value."""
        return values[:, None].expand(self._shape).flatten().index_select(0, self._places)

    def positions(self, starts: ArrayLike) -> Tensor:
        """Where each action lies if the segments begin at `starts`."""
        shifts = np.repeat(np.asarray(starts) - self.starts, self.lengths)
        return to_device(np.arange(len(shifts)) + shifts, self._device)

    @cached_property
    def _places(self) -> Tensor:
        return self.positions(np.arange(self._shape[0]) * self._shape[1])
