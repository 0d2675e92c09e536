"""The native engine: continuous batching over a stock transformers model.

    generate() ──> batch.add ──> batch.advance ──> head ──> pick_tokens ──> finished? ──> the caller
                                      ^                                        │ no
                                      └────────────────────────────────────────┘

One task runs this loop while there are samples. It yields after every pass, which is when new
requests join and finished ones are handed back.
"""

import asyncio
import time

import numpy as np
import torch

from rlhf.episode import Reply
from rlhf.errors import InputError, RunError
from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native.batch import Batch
from rlhf.generation.native.packed_layers import PackedLinears
from rlhf.generation.native.row_batch import RowBatch
from rlhf.generation.native.sampling import pick_tokens
from rlhf.generation.native.tree_batch import TreeBatch
from rlhf.generation.sample import Sample
from rlhf.models.fused_decoder import fuse
from rlhf.models.fused_linear import FusedLinears
from rlhf.models.linear_layers import LinearLayer
from rlhf.models.role import Role
from rlhf.models.weights import Weights

_PAUSE_SECONDS = 0.001


class NativeEngine:
    def __init__(self, policy: Role, cache_tokens: int, max_running: int, owns_weights: bool = True) -> None:
        """An engine that does not own its weights reads a learner's, as they are, and never writes them."""
        backbone = self._backbone = policy.backbone
        self._policy, self._cache_tokens, self._owns_weights = policy, cache_tokens, owns_weights
        self._replies: dict[Sample, asyncio.Future[Reply]] = {}
        self._loop: asyncio.Task[None] | None = None
        self._version, self._loaded, self._pause = 0, set[str](), 0.0
        self._is_loading, self.tokenizer = False, backbone.description.tokenizer
        self._packed: list[PackedLinears] = []
        policy.activate()
        if owns_weights and backbone.fast_paths:
            self._fuse_layers()
        self._batch: Batch = (
            TreeBatch(backbone.model, cache_tokens, max_running, backbone.fast_paths)
            if backbone.uses_tree
            else RowBatch(backbone.model, cache_tokens, max_running)
        )

    def _fuse_layers(self) -> None:
        def packed(layers: list[LinearLayer]) -> PackedLinears:
            self._packed.append(PackedLinears(layers))
            return self._packed[-1]

        model = self._backbone.model
        can_merge = model.device.type == "cpu" and model.dtype == torch.float32
        fuse(model, packed if can_merge else FusedLinears, differentiable=False)

    async def generate(self, request: Request) -> Reply:
        sample = Sample(request)
        if sample.longest > self._cache_tokens:
            raise InputError(
                f"A request may reach {sample.longest} tokens. Raise rollout.cache_tokens to that."
            )
        reply = self._replies[sample] = asyncio.get_running_loop().create_future()
        self._batch.add(sample)
        self._keep_running()
        try:
            return await reply
        finally:
            self._drop(sample)

    @torch.no_grad()
    def _copy_in(self, bucket: Weights) -> None:
        body, tensors = self._policy.body, bucket.tensors()
        self._loaded = (self._loaded if bucket.index else set()) | tensors.keys()
        unmatched = self._loaded ^ body.keys() if bucket.is_last else self._loaded - body.keys()
        if unmatched:
            raise RunError(f"Learner and generator train different weights, such as {min(unmatched)}.")
        for name, tensor in tensors.items():
            body[name].copy_(tensor)
        for layers in self._packed if bucket.is_last else ():
            layers.refresh()

    async def load_weights(self, bucket: Weights) -> None:
        if self._owns_weights:
            self._copy_in(bucket)
        self._is_loading = not bucket.is_last
        if bucket.is_last:
            self._version = bucket.version
            self._batch.clear_cache()
            self._keep_running()

    async def clear_cache(self) -> None:
        self._batch.clear_cache()

    async def sleep(self) -> None:
        self._batch.release_memory()
        torch.cuda.empty_cache()

    async def wake(self) -> None:
        """The cache is made again when it is first written."""

    def close(self) -> None:
        self._batch.release_memory()

    def _keep_running(self) -> None:
        if self._replies and (self._loop is None or self._loop.done()):
            self._loop = asyncio.create_task(self._run())

    async def _run(self) -> None:
        await asyncio.sleep(self._pause)
        while self._replies and not self._is_loading:
            start = time.perf_counter()
            try:
                self._advance()
            except Exception as error:  # whoever waits is told; the cache may be half written
                for sample, reply in list(self._replies.items()):
                    self._drop(sample)
                    if not reply.done():
                        reply.set_exception(error)
                self._batch.clear_cache()
            # A call from Ray takes several turns of the event loop, and each would wait for a whole pass.
            self._pause = _PAUSE_SECONDS if time.perf_counter() - start > 20 * _PAUSE_SECONDS else 0
            await asyncio.sleep(self._pause)

    @torch.inference_mode()
    def _advance(self) -> None:
        self._policy.activate()
        samples, states = self._batch.advance()
        if not samples:
            return
        # Samples that are still alike share one distribution, and differ only in their draws.
        alike: dict[tuple[int, Sampling], int] = {}
        choices = [
            alike.setdefault((row, s.sampling), len(alike))
            for row, s in zip(states.rows.tolist(), samples, strict=True)
        ]
        logits = self._backbone.head.logits(states.select(np.array([row for row, _ in alike])))
        draws = [sample.random.random() for sample in samples]
        tokens, logprobs = pick_tokens(logits, [sampling for _, sampling in alike], choices, draws)
        for sample, token, logprob in zip(samples, tokens, logprobs, strict=True):
            sample.append(token, logprob, self._version)
            if reply := sample.finished_reply(self._decode):
                if not self._replies[sample].done():
                    self._replies[sample].set_result(reply)
                self._drop(sample)

    def _drop(self, sample: Sample) -> None:
        if self._replies.pop(sample, None) is not None:
            self._batch.remove(sample)

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
