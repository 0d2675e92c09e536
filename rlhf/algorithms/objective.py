"""What a learner is asked to minimise: a weighted sum of losses, each over one episode or one pair."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rlhf.device import to_device
from rlhf.episode import Episode, Floats, Output
from rlhf.recipe.algorithm import Aggregation

Example = tuple[Episode, ...]  # one episode, or a chosen and a rejected one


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


@dataclass(frozen=True)
class Forward:
    """What the model has just computed for some episodes. Only these tensors carry a gradient.

    Each output holds the episodes one after the other, so a loss launches as many kernels for a hundred
    episodes as for one. Nothing here makes the host wait for a GPU.
    """

    episodes: list[Episode]
    outputs: dict[Output, Tensor]

    @cached_property
    def by_episode(self) -> Segments:
        return Segments([each.action_count for each in self.episodes], self._like.device)

    def lengths(self, output: Output) -> list[int]:
        """How many rows of that output each episode has."""
        return [1] * len(self.episodes) if output == "score" else self.by_episode.lengths.tolist()

    def constant(self, values: ArrayLike) -> Tensor:
        """The values as a tensor on the outputs' device, in their dtype."""
        return to_device(values, self._like.device, self._like.dtype)

    def per_action(self, pick: Callable[[Episode], Floats | None], otherwise: Tensor | None = None) -> Tensor:
        """Joins an annotation of the episodes. Those that lack it take their part of `otherwise`."""
        rows, lengths = list(map(pick, self.episodes)), self.by_episode.lengths
        if not any(lacking := [row is None for row in rows]):
            return self.constant(np.concatenate([row for row in rows if row is not None]))
        assert otherwise is not None, "an episode lacks what its loss needs"
        if all(lacking):
            return otherwise
        filled = [np.zeros(n) if row is None else row for row, n in zip(rows, lengths, strict=True)]
        is_lacking = to_device(np.repeat(lacking, lengths), otherwise.device)
        return torch.where(is_lacking, otherwise, self.constant(np.concatenate(filled)))

    def select(self, episodes: list[Episode]) -> "Forward":
        """The part of these episodes, in their order."""
        if episodes == self.episodes:
            return self
        places = {episode: place for place, episode in enumerate(self.episodes)}
        chosen, part = [places[each] for each in episodes], Forward(episodes, {})
        actions = Segments(self.by_episode.lengths[chosen], self._like.device)
        rows = actions.positions(self.by_episode.starts[chosen])
        for name, output in self.outputs.items():
            part.outputs[name] = output.index_select(
                0, to_device(chosen, output.device) if name == "score" else rows
            )
        return part

    @property
    def _like(self) -> Tensor:
        return next(iter(self.outputs.values()))


@dataclass(frozen=True)
class Replies:
    """One side of some preference pairs, as a loss sees it. Each tensor has one value for each pair."""

    logprobs: Tensor  # the policy's, summed over the reply
    log_ratios: Tensor  # the same, less the reference's
    lengths: Tensor  # in tokens

    @classmethod
    def of(cls, forward: Forward, has_reference: bool = True) -> "Replies":
        """Sums a pass over each reply. Without a reference, the log-ratios are the log-probabilities."""
        episodes, own = forward.by_episode, forward.outputs["logprobs"]
        gains = own - forward.per_action(lambda each: each.reference_logprobs) if has_reference else own
        return cls(episodes.sum(own), episodes.sum(gains), forward.constant(episodes.lengths))

    @property
    def mean_logprobs(self) -> Tensor:
        return self.logprobs / self.lengths


@dataclass(frozen=True)
class Loss:
    """What a loss function makes of the examples in one pass."""

    total: Tensor  # [examples], each summed over its actions
    statistics: dict[str, Tensor] = field(default_factory=dict)  # reported as means over all their entries


@dataclass(frozen=True)
class Objective:
    """One term of an update's loss, with the weight of each example in it."""

    name: str  # begins the names of its metrics
    reads: frozenset[Output]
    loss: Callable[..., Loss]  # takes one `Forward`, or for pairs one of the chosen and one of the rejected
    weights: dict[Example, float]  # fixed before the batch is split, so no split changes the gradient
    is_written: bool = False  # its text was not sampled, so it is read at a temperature of 1


def _only_output(outputs: Tensor) -> Tensor:
    return outputs[:, 0]


@dataclass(frozen=True)
class Head:
    """A linear layer on the final hidden state."""

    width: int = 1
    to_value: Callable[[Tensor], Tensor] = _only_output  # from [actions, width] to [actions]
    after_update: Callable[[Tensor], Tensor] | None = None  # from its weight to a new one
    at_start: Callable[[Tensor], Tensor] = torch.clone  # the same, for a wide head's random weight


@dataclass(frozen=True)
class CriticDesign:
    """A kind of critic: its head, its loss and the outputs that the loss reads."""

    reads: frozenset[Output]
    loss: Callable[[Forward], Loss]
    head: Head = Head()
    aggregation: Aggregation = "token_mean"


@dataclass(frozen=True)
class Minibatch:
    """One optimiser update. Its objectives are summed. Those of one `part` share a forward pass."""

    objectives: list[Objective]

    @property
    def reads(self) -> frozenset[Output]:
        return frozenset(output for objective in self.objectives for output in objective.reads)

    def part(self, is_written: bool) -> "Minibatch":
        """The objectives on written text, or those on sampled episodes."""
        return Minibatch([each for each in self.objectives if each.is_written == is_written])

    @property
    def examples(self) -> list[Example]:
        """Every episode once, with its partner if any objective pairs it."""
        widest: dict[Episode, Example] = {}
        for example in sorted((each for objective in self.objectives for each in objective.weights), key=len):
            widest |= dict.fromkeys(example, example)
        return list(dict.fromkeys(widest.values()))

    def share(self, examples: list[Example]) -> "Minibatch":
        """The part that these examples make up, with their weights unchanged."""
        members = {episode for example in examples for episode in example}
        objectives = []
        for objective in self.objectives:
            weights = {each: weight for each, weight in objective.weights.items() if each[0] in members}
            objectives.append(dataclasses.replace(objective, weights=weights))
        return Minibatch(objectives)

    @property
    def episodes(self) -> list[Episode]:
        return [episode for example in self.examples for episode in example]
