"""The role that samples. It carries requests and replies in batches, to spare a call for each."""

import asyncio

from rlhf.episode import Reply
from rlhf.generation.interface import Engine, Request
from rlhf.generation.native.engine import NativeEngine
from rlhf.learning.learner import Learner
from rlhf.models.backbone import Backbone
from rlhf.models.role import Role, RoleSpec
from rlhf.models.weights import Weights
from rlhf.recipe.schema import RolloutSettings


class Generator:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: dict[int, asyncio.Task[Reply]] = {}
        self._finished: list[int] = []
        self._news = asyncio.Event()

    def submit(self, requests: dict[int, Request]) -> None:
        """The requests join the engine together, in this order."""
        for request_id, request in requests.items():
            self._running[request_id] = asyncio.create_task(self._generate(request_id, request))

    async def collect(self) -> dict[int, Reply]:
        """Waits for at least one reply, and returns all that have finished."""
        await self._news.wait()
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

    def load_weights(self, weights: Weights) -> None:
        self._engine.load_weights(weights)

    def clear_cache(self) -> None:
        self._engine.clear_cache()

    async def _generate(self, request_id: int, request: Request) -> Reply:
        try:
            return await self._engine.generate(request)
        finally:
            if request_id in self._running:
                self._finished.append(request_id)
                self._news.set()


def load_generator(policy: RoleSpec, settings: RolloutSettings) -> Generator:
    role = Role(Backbone(policy.model), policy, seed=0)
    return Generator(NativeEngine(role, settings.cache_tokens, settings.max_running))


def generator_on_learner(learner: Learner, policy: str, settings: RolloutSettings) -> Generator:
    """One-copy mode."""
    role = learner.roles[policy]
    return Generator(NativeEngine(role, settings.cache_tokens, settings.max_running, owns_weights=False))
