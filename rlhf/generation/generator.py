"""The role that samples. It carries requests and replies in batches, to spare a call for each."""

import asyncio
import os
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import psutil
import torch

from rlhf.episode import Reply
from rlhf.errors import InputError
from rlhf.generation.interface import Engine, EngineSpec, Request
from rlhf.generation.native.cache_size import AutomaticCache
from rlhf.generation.native.engine import NativeEngine
from rlhf.learning.learner import Learner
from rlhf.models.backbone import Backbone
from rlhf.models.loading import default_device
from rlhf.models.role import Role
from rlhf.models.transfer.links import Link
from rlhf.models.weights import Arrivals, Weights
from rlhf.tracking.usage import Meter, Usage

_GATHERING_SECONDS = 5e-5  # for each running request, since every call costs the controller time
_VLLM_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_HOST_IP": "127.0.0.1",  # a replica never leaves its node
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads
    "VLLM_DISABLE_COMPILE_CACHE": "1",  # replicas on a node would write the same files at once
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # other workers use these cores too
}


class Generator:
    """The worker that samples replies from an engine, and takes new weights."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: dict[int, asyncio.Task[Reply]] = {}
        self._finished: list[int] = []
        self._news = asyncio.Event()
        self._arrivals, self._generating = Arrivals(), 0
        # vLLM's GPU memory belongs to its child processes, and this one must not open a CUDA context to ask.
        is_native = isinstance(engine, NativeEngine)
        children = [] if is_native else psutil.Process().children(recursive=True)
        self._meter = Meter(default_device() if is_native else torch.device("cpu"), children)

    def submit(self, requests: dict[int, Request]) -> None:
        """The requests join the engine together, in this order."""
        for request_id, request in requests.items():
            self._running[request_id] = asyncio.create_task(self._generate(request_id, request))

    async def collect(self) -> dict[int, Reply]:
        """Waits for at least one reply, then briefly for others if many are running."""
        await self._news.wait()
        await asyncio.sleep(min(_GATHERING_SECONDS * (len(self._running) - len(self._finished)), 0.1))
        self._news.clear()
        finished, self._finished = self._finished, []
        return {request_id: self._running.pop(request_id).result() for request_id in finished}

    def abort(self) -> None:
        """Drops every request, finished or not."""
        for task in self._running.values():
            task.cancel()
        self._running.clear()
        self._finished.clear()
        self._news.set()

    async def connect(self, link: Link) -> list[str]:
        """Joins the direct route of the weight sync."""
        return await self._engine.connect(link)

    async def load_weights(self, bucket: Weights) -> int | None:
        """Returns the version that is now held, unless more of it is to come."""
        self._arrivals.admit(bucket)
        await self._engine.load_weights(bucket)
        return self._arrivals.complete

    async def clear_cache(self) -> None:
        await self._engine.clear_cache()

    async def sleep(self, keep_weights: bool = True) -> None:
        await self._engine.sleep(keep_weights)

    async def wake(self) -> None:
        await self._engine.wake()

    def usage(self) -> Usage:
        """Since the last report. It counts finished replies, and the time in which any request was open."""
        return self._meter.report()

    def close(self) -> None:
        self._engine.close()

    async def _generate(self, request_id: int, request: Request) -> Reply:
        self._generating += 1
        self._meter.start()
        try:
            reply = await self._engine.generate(request)
            self._meter.count(len(reply.token_ids))
            tokens = reply.token_ids.tolist()
            spoken = tokens[:-1] if tokens[-1] in request.sampling.stop_ids else tokens
            decode = partial(self._engine.tokenizer.decode, clean_up_tokenization_spaces=False)
            text = str(decode(spoken, skip_special_tokens=True))
            return replace(reply, text=text, raw_text=str(decode(tokens)))
        finally:
            self._generating -= 1
            if not self._generating:
                self._meter.stop()
            if request_id in self._running:
                self._finished.append(request_id)
                self._news.set()


def load_generator(spec: EngineSpec) -> Generator:
    """Builds a generator that has its own copy of the weights, on the native engine or vLLM."""
    if spec.kind == "native":
        return _native(Role(Backbone(spec.policy.model), spec.policy, seed=0), spec, owns_weights=True)
    if find_spec("vllm") is None:
        raise InputError(
            "The generator's node has no vLLM. Install 'rlhf[vllm]', or set rollout.engine=native."
        )
    for name, value in _VLLM_DEFAULTS.items():
        os.environ.setdefault(name, value)
    from rlhf.generation.vllm.engine import VllmEngine

    return Generator(VllmEngine(spec))


def generator_on_learner(learner: Learner, spec: EngineSpec) -> Generator:
    """Builds the generator of one-copy mode, which samples from the learner's own policy."""
    return _native(learner.roles[spec.policy.name], spec, owns_weights=False)


def generator_beside(learner: Learner, spec: EngineSpec) -> Generator:
    """For one process on a CPU: it has its own adapter, and reads the frozen weights of the learner."""
    policy = Role(Backbone(spec.policy.model), spec.policy, seed=0)
    policy.backbone.share_frozen_weights(learner.backbone)
    return _native(policy, spec, owns_weights=True)


def _native(policy: Role, spec: EngineSpec, owns_weights: bool) -> Generator:
    automatic = AutomaticCache(spec.longest_episode, spec.shares_devices and not spec.alternates)
    cache_tokens = spec.rollout.cache_tokens or automatic
    settings = spec.rollout.max_running, owns_weights, spec.rollout.routing_replay
    return Generator(NativeEngine(policy, cache_tokens, *settings))
