"""What a learner is asked to minimise: a weighted sum of losses, each over one episode or one pair."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from rlhf.episode import Episode

# Each is [actions], except for the score, which is [1].
Output = Literal["logprobs", "entropies", "values", "score"]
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


@dataclass(frozen=True)
class Minibatch:
    """One optimiser update. Its objectives are summed, and share one forward pass."""

    objectives: list[Objective]

    @property
    def reads(self) -> frozenset[Output]:
        return frozenset(output for objective in self.objectives for output in objective.reads)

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
