"""One request while it is being generated."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from rlhf.episode import Finish, Reply
from rlhf.generation.interface import Request
from rlhf.models.decoder import States


class Sample:
    def __init__(self, request: Request) -> None:
        self.sampling = request.sampling
        self.tokens: list[int] = request.context.tolist()  # the context, then the reply so far
        # A stream of its own, one draw a token, makes a sample's randomness independent of its batch.
        self.random = np.random.default_rng(request.seed)
        self._context_length = len(self.tokens)
        self._logprobs: list[float] = []
        self._versions: list[int] = []

    @property
    def longest(self) -> int:
        return self._context_length + self.sampling.max_new_tokens

    def append(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)

    def finished_reply(self, decode: Callable[[list[int]], str]) -> Reply | None:
        stopped = self.tokens[-1] in self.sampling.stop_ids or self._reached_stop_string(decode)
        if not stopped and len(self.tokens) < self.longest:
            return None
        finish: Finish = "stop" if stopped else "length"
        token_ids = np.array(self.tokens[self._context_length :], dtype=np.int32)
        return Reply(
            token_ids, np.array(self._logprobs, np.float32), np.array(self._versions, np.int32), finish
        )

    def _reached_stop_string(self, decode: Callable[[list[int]], str]) -> bool:
        if not self.sampling.stop_strings:
            return False
        # A token is at least one byte. The spare token keeps a leading space, which decoding may strip.
        reach = max(len(stop.encode()) for stop in self.sampling.stop_strings) + 1
        tail = decode(self.tokens[max(self._context_length, len(self.tokens) - reach) :])
        return any(stop in tail for stop in self.sampling.stop_strings)


class Batch(Protocol):
    """Runs the model for a changing set of samples, and owns their cache."""

    def add(self, sample: Sample) -> None: ...

    def remove(self, sample: Sample) -> None: ...

    def clear_cache(self) -> None:
        """Samples in flight stay, and are computed again from their first token."""

    def advance(self) -> tuple[list[Sample], States]:
        """Computes some tokens. Returns the samples that now need their next token, and their states."""
