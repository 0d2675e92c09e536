"""What a learner is asked to minimise: a weighted sum of losses, each over one episode or one pair."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from rlhf.episode import Episode
from rlhf.recipe.algorithm import Aggregation

Output = Literal[
    "logprobs",  # [actions], as are the next three
    "entropies",
    "top_probabilities",
    "values",
    "score",  # [1], at the transcript's last token
    "head",  # [actions, head's width], just before each action
    "head_after",  # the same, at the action itself
    "hidden",  # [actions, model's width], just before each action
]
Example = tuple[Episode, ...]  # one episode, or a chosen and a rejected one


@dataclass(frozen=True)
class Forward:
    """What the model has just computed for an episode. Only these tensors carry a gradient."""

    episode: Episode
    outputs: dict[Output, Tensor]


@dataclass(frozen=True)
class Loss:
    total: Tensor  # summed over the example's actions
    statistics: dict[str, Tensor] = field(default_factory=dict)  # reported as means over all their entries


@dataclass(frozen=True)
class Objective:
    name: str  # begins the names of its metrics
    reads: frozenset[Output]
    loss: Callable[..., Loss]  # takes a `Forward` for each episode of an example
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
        return Minibatch(
            [
                dataclasses.replace(each, weights={k: v for k, v in each.weights.items() if k[0] in members})
                for each in self.objectives
            ]
        )

    @property
    def episodes(self) -> list[Episode]:
        return [episode for example in self.examples for episode in example]
