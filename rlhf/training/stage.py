"""What the loop needs of an algorithm: where a step's episodes come from, and how it learns from them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rlhf.checkpoint.checkpoints import Position
from rlhf.episode import Episode
from rlhf.tracking.metrics import Metrics


@dataclass(frozen=True)
class Batch:
    """The episodes that one step has collected, with its place in the data."""

    episodes: list[Episode]  # all that were made, for metrics and logs
    kept: list[Episode]  # those that passed the filter
    position: Position  # from which a run goes on once it has learnt from this batch
    metrics: Metrics


class Stage(Protocol):
    """What the loop needs of a kind of training: collecting a batch, and learning from it."""

    state: dict[str, float]  # what it carries from step to step; saved in checkpoints

    async def collect(self, step: int) -> Batch:
        """Gathers the step's batch. It changes no weights, so it may be abandoned."""

    async def learn(self, episodes: list[Episode], step: int, unfiltered: Sequence[Episode] = ()) -> Metrics:
        """Makes the step's updates from its episodes. `unfiltered` also has those that were dropped."""

    async def evaluate(self) -> Metrics:
        """What it can say about held-out data without sampling."""

    def save(self, folder: Path) -> None:
        """Adds to a checkpoint whatever is too large for `state`."""

    def load(self, folder: Path, changed: Collection[str]) -> None:
        """Restores what `save` wrote, except what depends on the keys that a fork has `changed`."""

    async def close(self) -> None:
        """Drops the work that it has started for later steps."""
