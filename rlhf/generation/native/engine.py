"""The native engine: continuous batching over a stock transformers model.

    generate() ──> batch.add ──> batch.advance ──> new tokens ──> finished? ──> the caller
                                      ^                               │ no
                                      └───────────────────────────────┘

One task runs this loop while there are samples. It yields after every pass, or on a GPU after every burst
of them, which is when new requests join and finished ones are handed back.
"""

import asyncio
import time
from functools import cached_property
from typing import Protocol

import torch

from rlhf.device import free_gpu_bytes
from rlhf.episode import Reply
from rlhf.errors import InputError, RunError
from rlhf.generation.interface import Request
from rlhf.generation.native.burst_batch import BurstBatch
from rlhf.generation.native.cache_size import AutomaticCache, running_within
from rlhf.generation.native.hybrid_batch import HybridBatch
from rlhf.generation.native.kernel_attention import kernel_is_exact
from rlhf.generation.native.packed_layers import PackedLinears
from rlhf.generation.native.row_batch import RowBatch
from rlhf.generation.native.sampling import Drawn
from rlhf.generation.native.tree_batch import TreeBatch
from rlhf.generation.sample import Sample
from rlhf.models.backbone import Backbone
from rlhf.models.kernels.fused_decoder import fused_passes
from rlhf.models.kernels.fused_linear import FusedLinears
from rlhf.models.kernels.joined_linear import JoinedLinears
from rlhf.models.kernels.linear_layers import LinearLayer, Linears, using_passes
from rlhf.models.role import Role
from rlhf.models.transfer import packing
from rlhf.models.transfer.links import Link
from rlhf.models.transfer.receiver import Receiver
from rlhf.models.weights import Weights
from rlhf.torch_state import with_state, workers_state

_PAUSE_SECONDS = 0.001


class Batch(Protocol):
    """Runs the model for a changing set of samples, and owns their KV cache."""

    def add(self, sample: Sample) -> None:
        """Takes a sample in."""

    def remove(self, sample: Sample) -> None:
        """Lets a sample go, finished or not."""

    def resize_cache(self, tokens: int) -> None:
        """Also empties it and frees its memory. Samples in flight stay, and are computed again."""

    def advance(self) -> list[Drawn]:
        """Computes some tokens. The caller gives each sample those drawn for it, or removes the sample."""


class NativeEngine:
    """Samples from a role's own model, in this process."""

    def __init__(
        self,
        policy: Role,
        cache_tokens: int | AutomaticCache,
        max_running: int,
        owns_weights: bool = True,
        keeps_routes: bool = False,
    ) -> None:
        """An engine that does not own its weights reads a learner's, and never changes their values."""
        backbone = self._backbone = policy.backbone
        self._policy, self._owns_weights = policy, owns_weights
        self._asked_cache, self._cache_tokens, self._max_running = cache_tokens, 0, max_running
        self._replies: dict[Sample, asyncio.Future[Reply]] = {}
        self._loop: asyncio.Task[None] | None = None
        self._version, self._pause = 0, 0.0
        self._loaded, self._is_loading = set[str](), False
        self.tokenizer = backbone.description.tokenizer
        self._torch_state = workers_state()
        self._copies: list[PackedLinears | JoinedLinears] = []  # of weights, made again for each version
        policy.activate()
        is_fast_gpu = backbone.fast_paths and backbone.device.type == "cuda"
        fuses = is_fast_gpu or (backbone.fast_paths and owns_weights)
        self._passes = fused_passes(backbone.model, self._combine, differentiable=False) if fuses else {}
        with using_passes(self._passes):
            self._batch = _choose_batch(backbone, max_running, keeps_routes)
        if keeps_routes:
            if not isinstance(self._batch, TreeBatch):
                raise InputError(
                    "rollout.routing_replay needs a model that runs on the token tree. Remove it."
                )
            self._batch.keeps_routes = True

    def _combine(self, layers: list[LinearLayer]) -> Linears:
        weight = layers[0].weight
        if weight.is_cpu and weight.dtype == torch.float32:
            self._copies.append(packed := PackedLinears(layers))
            return packed
        if not (self._owns_weights or layers[0].is_frozen):  # an optimiser's weights must not be moved
            return FusedLinears(layers)
        if isinstance(fused := self._backbone.fuse_linears(layers), JoinedLinears):
            fused.refresh()
            self._copies.append(fused)
            return fused.decode
        return fused

    async def generate(self, request: Request) -> Reply:
        sample = Sample(request)
        if not self._cache_tokens:
            self._size_cache()
        if sample.longest > self._cache_tokens:
            raise InputError(
                f"A request may reach {sample.longest} tokens. Raise rollout.cache_tokens to that."
            )
        self._batch.add(sample)
        reply = self._replies[sample] = asyncio.get_running_loop().create_future()
        self._keep_running()
        try:
            return await reply
        finally:
            self._drop(sample)

    def _size_cache(self) -> None:
        """At the first request, when the learners on this GPU have loaded their weights."""
        asked = self._asked_cache
        running, states = self._max_running, 0
        if isinstance(self._batch, HybridBatch):
            if (device := self._backbone.device).type == "cuda":
                running = running_within(free_gpu_bytes(device), self._batch.sample_bytes, running)
            self._batch.allow(running)
            states = running * self._batch.sample_bytes
        self._cache_tokens = (
            asked if isinstance(asked, int) else asked.tokens(self._backbone, running, states)
        )
        self._empty_cache()

    def _empty_cache(self) -> None:
        self._batch.resize_cache(self._cache_tokens)

    @torch.no_grad()
    def _copy_in(self, bucket: Weights) -> None:
        body, manifest = self._policy.body, bucket.manifest
        self._loaded = self._loaded if bucket.index else set()
        for tensors in self._receiver.receive(manifest, bucket.is_last) if manifest else [bucket.tensors()]:
            self._loaded |= tensors.keys()
            for name in tensors.keys() & body.keys():
                packing.copy(tensors[name], body[name])
        if unmatched := self._loaded ^ body.keys() if bucket.is_last else self._loaded - body.keys():
            raise RunError(f"Learner and generator train different weights, such as {min(unmatched)}.")

    @cached_property
    def _receiver(self) -> Receiver:
        device = self._backbone.device  # a GPU's allocator reuses memory by itself
        return Receiver(device, reuses_memory=device.type == "cpu")

    async def connect(self, link: Link) -> list[str]:
        return [await asyncio.to_thread(self._receiver.connect, link)]

    async def load_weights(self, bucket: Weights) -> None:
        if bucket.manifest is not None:  # it waits for the network, and the worker must go on answering
            self._is_loading = True
            await asyncio.to_thread(self._copy_in, bucket)
        elif self._owns_weights:
            self._copy_in(bucket)
        self._is_loading = not bucket.is_last
        if bucket.is_last:
            self._version = bucket.version
            self._policy.activate()
            for layers in self._copies:
                layers.refresh()
            self._empty_cache()
            self._keep_running()

    async def clear_cache(self) -> None:
        self._empty_cache()

    async def sleep(self, keep_weights: bool = True) -> None:
        self._empty_cache()
        for layers in self._copies:
            if isinstance(layers, PackedLinears):
                layers.release()
        torch.cuda.empty_cache()

    async def wake(self) -> None:
        """The cache is made again when it is first written."""

    def close(self) -> None:
        self._empty_cache()

    def _keep_running(self) -> None:
        if self._replies and (self._loop is None or self._loop.done()):
            self._loop = asyncio.create_task(self._run())

    async def _run(self) -> None:
        await asyncio.sleep(self._pause)
        while self._replies and not self._is_loading:
            start = time.perf_counter()
            try:
                # An agent in this process may have changed torch's state.
                with with_state(self._torch_state), torch.profiler.record_function("generator"):
                    self._advance()
            except Exception as error:  # whoever waits is told; the cache may be half written
                for sample, reply in list(self._replies.items()):
                    self._drop(sample)
                    if not reply.done():
                        reply.set_exception(error)
                self._empty_cache()
            # A call from Ray takes several turns of the event loop, and each would wait for a whole pass.
            self._pause = _PAUSE_SECONDS if time.perf_counter() - start > 20 * _PAUSE_SECONDS else 0
            await asyncio.sleep(self._pause)

    @torch.inference_mode()
    def _advance(self) -> None:
        self._policy.activate()
        for layers in self._copies if not self._owns_weights else ():
            if isinstance(layers, JoinedLinears) and layers.is_stale:  # the learner has used them since
                layers.refresh()
        if self._backbone.routing is not None:  # a learner on this backbone may have left some
            self._backbone.routing.replayed = None
        with using_passes(self._passes):
            drawn = self._batch.advance()
        for sample, tokens, logprobs in drawn:
            if reply := sample.extend(tokens, logprobs, self._version, self._decode):
                if isinstance(self._batch, TreeBatch) and self._batch.keeps_routes:
                    reply = sample.with_routes(reply, self._batch.experts_of(sample))
                if not self._replies[sample].done():
                    self._replies[sample].set_result(reply)
                self._drop(sample)

    def _drop(self, sample: Sample) -> None:
        if self._replies.pop(sample, None) is not None:
            self._batch.remove(sample)

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def _choose_batch(backbone: Backbone, max_running: int, keeps_routes: bool) -> Batch:
    if backbone.uses_tree and backbone.tree_pass.mixing is None:
        is_fast_gpu = backbone.fast_paths and backbone.device.type == "cuda" and not keeps_routes
        kind = BurstBatch if is_fast_gpu and kernel_is_exact(backbone.model) else TreeBatch
        return kind(backbone, max_running)
    if backbone.uses_tree and (hybrid := HybridBatch(backbone)).is_exact():
        return hybrid
    return RowBatch(backbone, max_running)
