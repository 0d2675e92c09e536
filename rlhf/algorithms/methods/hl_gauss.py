"""HL-Gauss (arXiv 2403.03950): the critic classifies the return into bins, against a smoothed target."""

from functools import partial

import torch
from torch import Tensor

from rlhf.algorithms.objective import CriticDesign, Forward, Head, Loss
from rlhf.device import to_device
from rlhf.recipe.models import CriticSettings

SIGMA = 0.75  # in bins
_MARGIN = 3 * SIGMA  # on each side, since a target near an edge would be biased inward


def bin_edges(settings: CriticSettings) -> Tensor:
    """The edges of the value bins, with spare bins on both sides of the range."""
    low, high = settings.value_range
    width = (high - low) / (settings.bins - 2 * _MARGIN)
    return torch.linspace(low - _MARGIN * width, high + _MARGIN * width, settings.bins + 1)


def target_odds(targets: Tensor, edges: Tensor) -> Tensor:
    """The mass in each bin of a Gaussian around each target. From [actions] to [actions, bins]."""
    distances = edges - targets.clamp(edges[0], edges[-1])[:, None]
    below = torch.special.ndtr(distances / (SIGMA * (edges[1] - edges[0])))
    return below.diff() / (below[:, -1:] - below[:, :1])


def expected_value(logits: Tensor, edges: Tensor) -> Tensor:
    """The value that a distribution over the bins stands for."""
    return logits.softmax(-1) @ to_device((edges[:-1] + edges[1:]) / 2, logits.device, logits.dtype)


def hl_gauss_loss(forward: Forward, edges: Tensor) -> Loss:
    """The cross-entropy between the critic's bins and a Gaussian around the return."""
    logits = forward.outputs["head"]
    returns, edges = forward.per_action(lambda each: each.returns), forward.constant(edges)
    loss = -forward.by_episode.sum((target_odds(returns, edges) * logits.log_softmax(-1)).sum(1))
    return Loss(loss, {"out_of_range_share": (returns < edges[0]) | (returns > edges[-1])})


def critic(settings: CriticSettings) -> CriticDesign:
    """The HL-Gauss critic, whose head has one output for each bin."""
    edges = bin_edges(settings)
    head = Head(settings.bins, partial(expected_value, edges=edges))
    return CriticDesign(frozenset({"head"}), partial(hl_gauss_loss, edges=edges), head)
