"""A step's prompts and replies with varied lengths, which the roofline estimate and the GPU check share."""

import asyncio
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlhf.generation.interface import Engine, Request, Sampling


class _StopAfter(frozenset[int]):
    """Stop ids that hold a reply's nth token, whatever it is, since random weights never stop."""

    remaining: int

    def __contains__(self, token: object) -> bool:
        self.remaining -= 1
        return self.remaining <= 0

    def isdisjoint(self, tokens: Any) -> bool:
        """After a burst without a stop, the engine still asks about its last token."""
        if passes := self.remaining > len(tokens):
            self.remaining -= len(tokens) - 1
        return passes


@dataclass(frozen=True)
class Workload:
    """Prompts are of uniform length. Replies are log-normal, so that a few long ones hold up the rest."""

    prompts: int = 32
    samples: int = 8
    prompt_tokens: tuple[int, int] = (64, 448)
    median_reply: int = 320
    max_new_tokens: int = 1024
    vocabulary: int = 100_000  # that its random tokens are drawn from

    def contexts(self, seed: int = 0) -> list[NDArray[np.int32]]:
        """One for each sample. Only their tokens depend on the seed."""
        lengths = np.random.default_rng(0).integers(*self.prompt_tokens, self.prompts, endpoint=True)
        random = np.random.default_rng(seed)
        prompts = [random.integers(1, self.vocabulary, length, dtype=np.int32) for length in lengths]
        return [prompt for prompt in prompts for _ in range(self.samples)]

    @property
    def reply_lengths(self) -> list[int]:
        spread = np.random.default_rng(1).lognormal(0, 0.7, self.prompts * self.samples)
        return np.clip(self.median_reply * spread, 2, self.max_new_tokens).astype(int).tolist()

    async def generate(self, engine: Engine, seed: int) -> int:
        """Samples every reply, and returns their tokens. The engine learns of an end only when it comes."""
        requests: list[Request] = []
        for context, length in zip(self.contexts(seed), self.reply_lengths, strict=True):
            stop_ids = _StopAfter()
            stop_ids.remaining = length
            sampling = Sampling(self.max_new_tokens, stop_ids=stop_ids)
            requests.append(Request(context, sampling, seed=seed * 2**20 + len(requests)))
        replies = await asyncio.gather(*map(engine.generate, requests))
        if [len(each.token_ids) for each in replies] != self.reply_lengths:
            raise SystemExit("The replies do not have the workload's lengths.")
        return sum(self.reply_lengths)

    def __str__(self) -> str:
        return (
            f"{self.prompts} prompts of {self.prompt_tokens[0]} to {self.prompt_tokens[1]} tokens, each with "
            f"{self.samples} replies of {min(self.reply_lengths)} to {max(self.reply_lengths):,} "
            f"({sum(self.reply_lengths):,} sampled tokens)"
        )
