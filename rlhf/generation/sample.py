"""One request while it is being generated."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rlhf.episode import Finish, Reply, identities
from rlhf.generation.interface import Request
from rlhf.models.experts import as_route_arrays


class Sample:
    """One request's tokens so far, and the rules that end its reply. Both engines use it."""

    def __init__(self, request: Request) -> None:
        self.sampling, self.urgent, self.media = request.sampling, request.urgent, request.media
        self.tokens: list[int] = request.context.tolist()  # the context, then the reply so far
        self.identities: list[int] = identities(request.context, request.media).tolist()  # of the same
        # A stream of its own, one draw a token, makes a sample's randomness independent of its batch.
        self.random = np.random.default_rng(request.seed)
        self.context_length = len(self.tokens)
        self._logprobs: list[float] = []
        self._versions: list[int] = []

    @property
    def longest(self) -> int:
        return self.context_length + self.sampling.max_new_tokens

    def extend(
        self, tokens: list[int], logprobs: list[float], version: int, decode: Callable[[list[int]], str]
    ) -> Reply | None:
        """Takes the tokens up to the first that ends the reply, and returns the reply if one did."""
        may_stop = self.sampling.stop_strings or not self.sampling.stop_ids.isdisjoint(tokens)
        size = 1 if may_stop else max(len(tokens), 1)
        for start in range(0, len(tokens), size):
            self.tokens += tokens[start : start + size]
            self.identities += tokens[start : start + size]
            self._logprobs += logprobs[start : start + size]
            self._versions += [version] * size
            if reply := self._finished_reply(decode):
                return reply
        return None

    def _finished_reply(self, decode: Callable[[list[int]], str]) -> Reply | None:
        stopped = self.tokens[-1] in self.sampling.stop_ids or self._reached_stop_string(decode)
        if not stopped and len(self.tokens) < self.longest:
            return None
        return self.reply("stop" if stopped else "length")

    def reply(self, finish: Finish) -> Reply:
        """The reply that has been sampled so far."""
        token_ids = np.array(self.tokens[self.context_length :], dtype=np.int32)
        logprobs, versions = np.array(self._logprobs, np.float32), np.array(self._versions, np.int32)
        return Reply(token_ids, logprobs, versions, finish)

    def with_routes(self, reply: Reply, experts: np.ndarray) -> Reply:
        """Adds the experts that computed each token of the context and the reply, but the last."""
        of_context, own = as_route_arrays(experts[: len(self.tokens) - 1], self.context_length)
        return replace(reply, arrays=reply.arrays | own, context_arrays=of_context)

    def _reached_stop_string(self, decode: Callable[[list[int]], str]) -> bool:
        if not self.sampling.stop_strings:
            return False
        # A token is at least one byte. The spare token keeps a leading space, which decoding may strip.
        reach = max(len(stop.encode()) for stop in self.sampling.stop_strings) + 1
        tail = decode(self.tokens[max(self.context_length, len(self.tokens) - reach) :])
        return any(stop in tail for stop in self.sampling.stop_strings)
