"""What a worker needs of the machinery that runs its model: one device, or its rank among several."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor, nn

from rlhf.models.shards import Shard
from rlhf.recipe.train import TrainSettings

Outputs = TypeVar("Outputs")
MOMENTS = ("exp_avg", "exp_avg_sq")
# A key, where its flat values start or None for all, and the values.
Fragment = tuple[str, int | None, Tensor]
ReadState = Callable[[str, int, int], Tensor]  # a key's flat values, from a start to a stop


@dataclass(frozen=True)
class Trained:
    """The parameters that one role trains, with its optimiser's settings."""

    weights: dict[str, nn.Parameter]
    settings: TrainSettings


class RoleOptimizer(Protocol):
    """One role's AdamW. Every tensor that it takes or gives is fp32."""

    def gradients(self) -> dict[str, Tensor]:
        """What the backward passes since the last step have added up, before clipping."""

    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing was changed."""

    def fragments(self) -> Iterator[Fragment]:
        """This rank's part of each weight's `NAME`, `NAME/exp_avg` and `NAME/exp_avg_sq`, and `NAME/step`."""

    def restore(self, read: ReadState) -> None:
        """Reads this rank's part of the same."""

    def rewrite(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        """Changes that weight, and leaves its moments."""


class Backend(Protocol):
    """Runs a model's passes and optimisers. All ranks of a group make the same calls, in the same order."""

    is_rank_zero: bool  # the rank that speaks for all
    rank: int | None  # among those that share the optimiser's state
    shard: Shard | None  # applied to the model's weights as they load

    def start(self, model: nn.Module, trained: dict[str, Trained]) -> dict[str, RoleOptimizer]:
        """Prepares the model for training, and returns each trained role's optimiser."""

    def agree_on_passes(self, wanted: int) -> int:
        """How many passes this rank must make, if its own work takes `wanted`."""

    def forward(self, compute: Callable[[], Outputs]) -> Outputs:
        """Runs a forward pass of the model. It must return its tensors bare, or in a list or dictionary."""

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Adds the loss's gradient, which is summed over ranks. It does nothing if gradients are off."""

    def recover(self) -> bool:
        """Drops the gradients after a pass that failed. False where other ranks are still in that pass."""

    def moments(self) -> list[Tensor]:
        """This rank's part of Adam's moments. They stay the same tensors for the whole run."""
