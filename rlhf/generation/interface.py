"""What every generation engine offers."""

from dataclasses import dataclass
from typing import Protocol

from rlhf.episode import Reply, Tokens
from rlhf.models.weights import Weights


@dataclass(frozen=True, slots=True)
class Sampling:
    """Every field is stated here; nothing comes from the model's generation config."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Request:
    context: Tokens
    sampling: Sampling
    seed: int


class Engine(Protocol):
    async def generate(self, request: Request) -> Reply:
        """The reply ends with the token that stopped it, if one did.

        Log-probabilities are those of the untruncated distribution at the request's temperature,
        or at 1 for a greedy request. Cancelling the call drops the request.
        """

    def load_weights(self, weights: Weights) -> None:
        """Later tokens are sampled from these weights, with nothing cached from earlier ones."""

    def clear_cache(self) -> None: ...
