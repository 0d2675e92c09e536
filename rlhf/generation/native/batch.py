"""What the engine needs of a batch."""

from typing import Protocol

from rlhf.generation.sample import Sample
from rlhf.models.decoder import States


class Batch(Protocol):
    """Runs the model for a changing set of samples, and owns their cache."""

    def add(self, sample: Sample) -> None: ...

    def remove(self, sample: Sample) -> None: ...

    def clear_cache(self) -> None:
        """Samples in flight stay, and are computed again from their first token."""

    def release_memory(self) -> None:
        """As `clear_cache`, and keeps nothing that would speed up the next pass."""

    def advance(self) -> tuple[list[Sample], States]:
        """Computes some tokens. Returns the samples that now need their next token, and their states."""
