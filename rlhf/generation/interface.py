"""What every generation engine offers."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from rlhf.episode import MediaSpan, Reply, Tokens
from rlhf.models.role import RoleSpec
from rlhf.models.transfer.links import Link
from rlhf.models.weights import Weights
from rlhf.recipe.rollout import EngineName, RolloutSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

VLLM_CPU_CACHE_BYTES = 2**31  # left alone, it would take nearly all of the machine's memory
_VLLM_MOST = 0.9  # of a GPU; the rest is for its CUDA context, and for weights on their way in
VLLM_WORKING_BYTES = 3 * 2**30  # its activations, logits and graphs, which count towards its share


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
    """A request to an engine for one reply to a context."""

    context: Tokens
    sampling: Sampling
    seed: int
    urgent: bool = False  # goes before the requests that are waiting
    media: Sequence[MediaSpan] = ()  # in the context


@dataclass(frozen=True)
class VllmNeeds:
    """The planner's estimate of what has to fit on each of vLLM's GPUs, in bytes."""

    weights: float = 0
    per_token: float = 0  # in the KV cache
    learners: float = 0  # the least that they hold there while vLLM is awake


@dataclass(frozen=True)
class EngineSpec:
    """All that a generator needs to start its engine."""

    kind: EngineName
    policy: RoleSpec
    rollout: RolloutSettings
    longest_episode: int  # tokens
    tensor_parallel: int = 1
    shares_devices: bool = False  # with learners
    needs: VllmNeeds = VllmNeeds()

    @property
    def alternates(self) -> bool:
        return self.shares_devices and not self.rollout.max_staleness

    @property
    def least_vllm_bytes(self) -> float:
        """On each GPU, with a KV cache of one episode."""
        return self.needs.weights + VLLM_WORKING_BYTES + self.longest_episode * self.needs.per_token

    def vllm_fits(self, gpu_bytes: float) -> bool:
        """Whether that is within its stated share, or else within what the learners leave."""
        stated = self.rollout.vllm.get("gpu_memory_utilization")
        room = stated * gpu_bytes if stated else _VLLM_MOST * gpu_bytes - self.needs.learners
        return self.least_vllm_bytes <= room

    def memory_share(self, gpu_bytes: float) -> float:
        """vLLM's share of a GPU of that size: what the learners leave, and at least room for one episode."""
        if stated := self.rollout.vllm.get("gpu_memory_utilization"):
            return stated
        least = self.least_vllm_bytes
        spare = max(_VLLM_MOST * gpu_bytes - self.needs.learners - least, 0)
        if self.shares_devices and not self.alternates:
            spare /= 2  # the other half lets the learners make larger passes
        return min((least + spare) / gpu_bytes, _VLLM_MOST)

    def vllm_cache_bytes(self, gpu_bytes: float | None) -> float:
        """What is left for vLLM's KV cache on a GPU of that size, or on a CPU."""
        if stated := self.rollout.vllm.get("kv_cache_memory_bytes"):
            return stated
        if gpu_bytes is None:
            return VLLM_CPU_CACHE_BYTES
        return self.memory_share(gpu_bytes) * gpu_bytes - self.needs.weights - VLLM_WORKING_BYTES


class Replica(Protocol):
    """One of the generators, as an episode sees it."""

    def generate(self, request: Request) -> Awaitable[Reply]:
        """Samples one reply."""


class Engine(Protocol):
    """An inference engine: the native one or vLLM."""

    tokenizer: "PreTrainedTokenizerBase"

    async def generate(self, request: Request) -> Reply:
        """The reply ends with the token that stopped it, if one did.

        Log-probabilities are at the request's temperature. Where the request is greedy or truncated,
        engines differ, and nothing is trained on them. Cancelling the call drops the request.
        """

    async def connect(self, link: Link) -> list[str]:
        """Returns the names by which the learners reach its ranks, or raises LinkFailed."""

    async def load_weights(self, bucket: Weights) -> None:
        """Open requests pause at a version's first bucket, and go on from that version after its last.

        Nothing that was cached from earlier weights is used again.
        """

    async def clear_cache(self) -> None:
        """Empties the prefix cache."""

    async def sleep(self, keep_weights: bool = True) -> None:
        """Frees what it can of the device's memory. No request may be open.

        Without `keep_weights` it may forget them, and requests then wait until all have been sent again.
        """

    async def wake(self) -> None:
        """Takes back the GPU memory that `sleep` gave up."""

    def close(self) -> None:
        """Frees the engine's memory, processes and files."""
