"""A frozen role whose weights are a moving average of the policy's. The average is kept in fp32."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.models.backend import Fragment, ReadState
from rlhf.models.shards import full_shape, gathered

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def truncated(ups: Tensor, downs: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """The factors of that rank which are nearest to ups @ downs, and the squared norm that they leave out."""
    (left, a), (right, b) = torch.linalg.qr(ups), torch.linalg.qr(downs.T)
    u, values, v = torch.linalg.svd(a @ b.T, full_matrices=False)
    up, down = left @ u[:, :rank] * values[:rank], v[:rank] @ right.T
    spare = rank - len(down)  # a narrow layer has a lower rank
    return (
        pad(up, (0, spare)).contiguous(),
        pad(down, (0, 0, 0, spare)).contiguous(),
        values[rank:].square().sum(),
    )


class MovingAverage:
    """Averages whole weights one by one on the host, or for an adapter the change that each layer makes."""

    def __init__(
        self, weights: Mapping[str, Tensor], decay: float, scales: Mapping[str, float], device: torch.device
    ) -> None:
        """`scales` has each layer of the policy's adapter, if there is one. This role's has a scale of 1."""
        self._weights, self._decay, self._scales = weights, decay, scales
        self._device = device if scales else torch.device("cpu")
        self._averages: dict[str, Tensor] = {}

    @torch.no_grad()
    def follow(self, policy: Mapping[str, Tensor]) -> float:
        """Moves towards these of the policy's weights. Returns the squared norm that had to be discarded."""
        names = sorted(policy.keys() & self._weights.keys())  # ranks must gather them in one order
        theirs = {name: policy[name].to(self._device, torch.float32) for name in names}
        for name in (each for each in theirs if each not in self._averages):
            with gathered([weight := self._weights[name]]):
                self._averages[name] = weight.detach().to(self._device, torch.float32, copy=True)
        own, decay, lost = self._averages, self._decay, torch.zeros((), device=self._device)
        for layer, scale in self._scales.items():  # averaged factors would not give the averaged product
            up, down = layer + _UP, layer + _DOWN
            ups = torch.cat([decay * own[up], (1 - decay) * scale * theirs[up]], dim=1)
            own[up], own[down], rest = truncated(ups, torch.cat([own[down], theirs[down]]), len(own[down]))
            lost += rest
        for name in () if self._scales else theirs:
            own[name].lerp_(theirs[name], 1 - decay)
        self._publish(names)
        return float(lost)

    def fragments(self) -> Iterator[Fragment]:
        """Its state, for a checkpoint."""
        return ((name, None, each) for name, each in self._averages.items())

    @torch.no_grad()
    def restore(self, read: ReadState) -> None:
        """Reads back what `fragments` gave."""
        shapes = {name: full_shape(self._weights[name]) for name in self._weights}
        self._averages = {
            n: read(n, 0, shape.numel()).view(shape).to(self._device) for n, shape in shapes.items()
        }
        self._publish(list(shapes))

    def _publish(self, names: list[str]) -> None:
        for name in names:
            with gathered([weight := self._weights[name]], modify=True):
                weight.copy_(self._averages[name])
