"""Evaluates a mini-batch's losses pass by pass, and adds up what is reported of them."""

from collections import defaultdict

import torch
from torch import Tensor

from rlhf.algorithms.objective import Forward, Minibatch
from rlhf.episode import Episode, Floats


class Tally:
    def __init__(self, minibatch: Minibatch) -> None:
        self._minibatch = minibatch
        self._losses = {f"{objective.name}/loss": list[Tensor]() for objective in minibatch.objectives}
        self._statistics = defaultdict[str, list[Tensor]](list)
        self._logprobs: dict[Episode, Tensor] = {}

    def add(self, forwards: dict[Episode, Forward]) -> list[Tensor]:
        """Returns the weighted losses of these episodes."""
        losses = []
        for objective in self._minibatch.objectives:
            for example, weight in objective.weights.items():
                if example[0] in forwards:
                    loss = objective.loss(*(forwards[episode] for episode in example))
                    losses.append(weight * loss.total)
                    self._losses[f"{objective.name}/loss"].append(losses[-1].detach())
                    for name, values in loss.statistics.items():
                        self._statistics[f"{objective.name}/{name}"].append(values.detach().flatten())
        if "logprobs" in self._minibatch.reads:
            self._logprobs |= {
                episode: each.outputs["logprobs"].detach() for episode, each in forwards.items()
            }
        return losses

    def metrics(self, is_first: bool) -> dict[str, tuple[float, int]]:
        """Sums and counts, which add up over ranks. A loss is a sum already, so one rank counts it."""
        losses = {name: (sum(map(float, parts)), int(is_first)) for name, parts in self._losses.items()}
        return losses | {
            name: (float(torch.cat(rows).sum()), sum(map(len, rows)))
            for name, rows in self._statistics.items()
        }

    def logprobs(self) -> list[Floats]:
        return [self._logprobs[each].cpu().numpy() for each in self._minibatch.episodes if self._logprobs]
