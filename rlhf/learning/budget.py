"""The tokens in a learner's pass. They are halved when memory runs out, which changes no gradient."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from rlhf.algorithms.objective import Example
from rlhf.errors import RunError

_OUT_OF_MEMORY = ("can't allocate memory", "bad_alloc", "out of memory")  # a CPU's has no class of its own


class TokenBudget:
    """Holds the most tokens that a pass may have. `choose` is asked once, when the first pass is planned."""

    def __init__(self, choose: Callable[[], int]) -> None:
        self._choose = choose

    @cached_property
    def tokens(self) -> int:
        return self._choose()

    def halve(self, examples: list[Example], can_retry: bool) -> None:
        """Makes room for another try after memory has run out, or says why none can succeed."""
        gc.collect()
        torch.cuda.empty_cache()
        sizes = [sum(len(tokens) for e in each for tokens in e.inputs) for each in examples] or [1]
        if not can_retry:
            raise RunError(
                f"A learner ran out of memory in passes of {self.tokens:,} tokens. "
                "Lower train.microbatch_tokens, or set train.activation_checkpointing."
            )
        if self.tokens <= min(sizes) or len(sizes) == 1:
            raise RunError(
                f"The learner ran out of memory on one episode, of up to {max(sizes):,} tokens. "
                "Set train.activation_checkpointing, or lower rollout.max_episode_tokens."
            )
        self.tokens = min(self.tokens, sum(sizes)) // 2
        remedy = f"train.microbatch_tokens={self.tokens}"
        print(f"warning: the learner ran out of memory, and goes on with {remedy}.", file=sys.stderr)


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """Leaves the block if memory runs out. Past it, the error no longer holds the tensors of its frames."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or any(each in str(error) for each in _OUT_OF_MEMORY)):
            raise
