"""What every generation engine offers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from rlhf.episode import Reply, Tokens
from rlhf.models.role import RoleSpec
from rlhf.models.weights import Weights
from rlhf.recipe.rollout import RolloutSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

VLLM_CPU_CACHE_BYTES = 2**31  # left alone, it would take nearly all of the machine's memory


@dataclass(frozen=True)
class Sampling:
    """Every field is stated here; nothing comes from the model's generation config."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    context: Tokens
    sampling: Sampling
    seed: int
    urgent: bool = False  # goes before the requests that are waiting


@dataclass(frozen=True)
class EngineSpec:
    kind: Literal["native", "vllm"]
    policy: RoleSpec
    rollout: RolloutSettings
    longest_episode: int  # tokens
    tensor_parallel: int = 1
    shares_devices: bool = False  # with learners

    @property
    def takes_turns(self) -> bool:
        return self.shares_devices and not self.rollout.max_staleness

    @property
    def memory_share(self) -> float:
        """Of each GPU, for vLLM. Learners keep their weights there while they sleep."""
        return self.rollout.vllm.get("gpu_memory_utilization", 0.5 if self.shares_devices else 0.9)


class Engine(Protocol):
    tokenizer: "PreTrainedTokenizerBase"

    async def generate(self, request: Request) -> Reply:
        """The reply ends with the token that stopped it, if one did.

        Log-probabilities are at the request's temperature. Where the request is greedy or truncated,
        engines differ, and nothing is trained on them. Cancelling the call drops the request.
        """

    async def load_weights(self, bucket: Weights) -> None:
        """Open requests pause at a version's first bucket, and go on from that version after its last.

        Nothing that was cached from earlier weights is used again.
        """

    async def clear_cache(self) -> None: ...

    async def sleep(self) -> None:
        """Frees what it can of the device's memory. No request may be open."""

    async def wake(self) -> None: ...

    def close(self) -> None: ...
