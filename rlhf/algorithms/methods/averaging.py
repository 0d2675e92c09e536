"""Model averaging (arXiv 2309.06256): the share of the starting weights that each layer gets back."""

import math

import torch
from torch import Tensor

_FLOOR, _PENALTY = 0.2, 1e-4


def starting_logits(share: float, layers: int) -> Tensor:
    """The learnable logits at which every layer has the same share."""
    return torch.full((layers,), math.log(share / (1 - share)), requires_grad=True)


def layer_shares(logits: Tensor, share: float) -> Tensor:
    """Each layer's share of the starting weights. Their mean is `share`, whatever the logits."""
    gates = logits.sigmoid() + _FLOOR
    return share * gates / gates.mean()


def unevenness(shares: Tensor, share: float) -> Tensor:
    """A penalty on layers whose share departs from the mean."""
    return _PENALTY * (shares - share).abs().sum()
