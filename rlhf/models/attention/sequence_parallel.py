"""Sequence parallelism on the token tree, as in DeepSpeed-Ulysses.

    everywhere else   a rank has its slice of the tokens, with all heads
    in attention      a rank has all the tokens, for its slice of the heads

Every rank of a sequence gets the same episodes and computes the same loss, but its gradient flows only into
its own tokens. So the ranks' gradients add up, as those of data-parallel ranks do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, distributed, nn

from rlhf.device import to_device
from rlhf.models.attention.interface import Attend, AttentionLayer
from rlhf.models.attention.tree import Indices


@dataclass(frozen=True)
class SequenceParallel:
    """This rank's place among those that share each pass."""

    group: distributed.ProcessGroup
    rank: int
    size: int

    @classmethod
    def of_neighbours(cls, size: int) -> Self:
        """Every rank of the worker group has to call this."""
        group, _ = distributed.new_subgroups(size, timeout=timedelta(days=1))  # the controller's comes first
        return cls(group, distributed.get_rank(group), size)

    def least(self, value: int, device: torch.device) -> int:
        """The lowest of the ranks' values."""
        distributed.all_reduce(found := to_device(value, device), distributed.ReduceOp.MIN, self.group)
        return int(found)

    def own(self, values: np.ndarray) -> np.ndarray:
        """This rank's slice of an array with a row for each token. The last slices are padded with zeros."""
        padding = [(0, -len(values) % self.size)] + [(0, 0)] * (values.ndim - 1)
        return np.split(np.pad(values, padding), self.size)[self.rank]

    def attention(self, attend: Attend, tokens: int) -> Attend:
        """Wraps attention over a whole tree of so many tokens, for a pass over this rank's slice."""

        def exchanged(
            layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
        ) -> Tensor:
            # With fewer KV heads than ranks, several ranks get a copy of the same one.
            copies = self.size // math.gcd(self.size, key.shape[1])
            key, value = (each.repeat_interleave(copies, 1) if copies > 1 else each for each in (key, value))
            query, key, value = (self._to_heads(each)[:tokens] for each in (query, key, value))
            output = attend(
                layer, query, key, value, None if sinks is None else sinks.chunk(self.size)[self.rank]
            )
            return self._to_tokens(nn.functional.pad(output, (0, 0, 0, 0, 0, -tokens % self.size)))

        return exchanged

    def at_rows(self, hidden: Tensor, rows: Indices, compute: Callable[[Tensor, Indices], Tensor]) -> Tensor:
        """Computes a result for each of the tree's `rows` on the rank that has it. Every rank gets all."""
        is_own = rows // len(hidden) == self.rank
        # One more row keeps a rank that has none of them in the backward pass, where the others wait for it.
        which = np.flatnonzero(is_own)
        places = to_device(np.append(rows[which] % len(hidden), 0), hidden.device)
        own = compute(hidden.index_select(0, places), np.append(which, 0))[:-1]
        spread = own.new_zeros(len(rows), *own.shape[1:]).index_copy(0, to_device(which, own.device), own)
        distributed.all_reduce(whole := spread.detach().clone(), group=self.group)
        return torch.where(to_device(is_own, own.device).view(-1, *[1] * (own.ndim - 1)), spread, whole)

    def _to_heads(self, part: Tensor) -> Tensor:
        """[own tokens, heads, dim] to [all tokens, own heads, dim]."""
        return _AllToAll.apply(part.unflatten(1, (self.size, -1)).transpose(0, 1), self.group).flatten(0, 1)

    def _to_tokens(self, part: Tensor) -> Tensor:
        return _AllToAll.apply(part.unflatten(0, (self.size, -1)), self.group).transpose(0, 1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """Sends the nth entry to the nth rank. That is its own inverse, and so its own gradient."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: distributed.ProcessGroup) -> Tensor:
        ctx.group, received = group, parts.new_empty(parts.shape)
        distributed.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
