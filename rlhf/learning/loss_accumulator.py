"""Evaluates a mini-batch's losses pass by pass, and keeps what is reported on the device until the end."""

from collections import defaultdict
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.objective import Forward, Minibatch
from rlhf.episode import Episode, Floats, Output


class Readings:
    """One output of several passes, which the host reads with a single wait."""

    def __init__(self, output: Output) -> None:
        self._output, self._parts = output, list[Tensor]()
        self._episodes, self._lengths = list[Episode](), list[int]()

    def add(self, forward: Forward) -> None:
        """Keeps the output of one pass, on the device."""
        self._parts.append(forward.outputs[self._output].detach())
        self._episodes += forward.episodes
        self._lengths += forward.lengths(self._output)

    def of(self, episodes: list[Episode]) -> list[Floats]:
        """Each episode's output, read from the device in one go."""
        if not self._parts:
            return []
        rows = np.split(torch.cat(self._parts).cpu().numpy(), list(accumulate(self._lengths))[:-1])
        found = dict(zip(self._episodes, rows, strict=True))
        return [found[each].copy() for each in episodes]  # a view would keep all the others in memory


class LossAccumulator:
    """Turns each pass into its share of the loss, and adds up the metrics."""

    def __init__(self, minibatch: Minibatch) -> None:
        self._minibatch, self._logprobs = minibatch, Readings("logprobs")
        self._sums: list[tuple[str, Tensor, int]] = []  # a metric's name, a sum, and its number of terms

    def add(self, forward: Forward) -> Tensor:
        """Returns the sum of the objectives' weighted losses on the episodes of this pass."""
        losses, places = [], {episode: place for place, episode in enumerate(forward.episodes)}
        for objective in self._minibatch.objectives:
            examples = sorted(
                (each for each in objective.weights if each[0] in places), key=lambda each: places[each[0]]
            )
            if not examples:
                continue
            loss = objective.loss(*(forward.select(list(side)) for side in zip(*examples, strict=True)))
            assert loss.total.shape == (len(examples),), "a loss has one total for each example"
            weights = forward.constant([objective.weights[each] for each in examples])
            losses.append((weights * loss.total).sum())
            self._sums.append((f"{objective.name}/loss", losses[-1].detach(), 0))
            for name, values in loss.statistics.items():
                total = values.detach().sum(dtype=loss.total.dtype)
                self._sums.append((f"{objective.name}/{name}", total, values.numel()))
        if "logprobs" in forward.outputs:
            self._logprobs.add(forward)
        # These add nothing, but take every rank's backward pass through the same modules.
        return torch.stack(losses + [output[:0].sum() for output in forward.outputs.values()]).sum()

    def metrics(self, is_rank_zero: bool) -> dict[str, tuple[float, int]]:
        """Sums and counts, which add up over ranks. A loss is a sum already, so one rank counts it."""
        found = defaultdict[str, tuple[float, int]](lambda: (0.0, 0))
        found.update({f"{each.name}/loss": (0.0, int(is_rank_zero)) for each in self._minibatch.objectives})
        totals = torch.stack([total for _, total, _ in self._sums]).tolist() if self._sums else []
        for (name, _, count), total in zip(self._sums, totals, strict=True):
            found[name] = found[name][0] + total, found[name][1] + count
        return dict(found)

    def logprobs(self) -> list[Floats]:
        """The log-probabilities that the passes computed, for each episode of the mini-batch."""
        return self._logprobs.of(self._minibatch.episodes)
