"""What the engine needs of a batch."""

from typing import Protocol

from rlhf.generation.native.sampling import Drawn
from rlhf.generation.sample import Sample


class Batch(Protocol):
    """Runs the model for a changing set of samples, and owns their KV cache."""

    def add(self, sample: Sample) -> None: ...

    def remove(self, sample: Sample) -> None: ...

    def resize_cache(self, tokens: int) -> None:
        """Also empties it and frees its memory. Samples in flight stay, and are computed again."""

    def advance(self) -> list[Drawn]:
        """Computes some tokens. The caller gives each sample those drawn for it, or removes the sample."""
