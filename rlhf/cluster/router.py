"""Spreads requests over the generator's replicas."""

import asyncio

from rlhf.cluster.generator_client import GeneratorClient
from rlhf.cluster.group import WorkerGroup
from rlhf.cluster.turns import Turns
from rlhf.episode import Reply
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Request


class Router:
    """A group's samples and their later turns go to the replica that holds their prefix.

    A new group goes to the replica with the fewest requests open.
    """

    def __init__(self, generators: WorkerGroup[Generator], turns: Turns) -> None:
        self._generators = generators
        self._clients = [GeneratorClient(replica, turns) for replica in generators.members]
        self._open = [0] * len(self._clients)
        self._homes: dict[int, int] = {}

    async def generate(self, request: Request, group: int) -> Reply:
        home = self._homes.setdefault(group, self._open.index(min(self._open)))
        self._open[home] += 1
        try:
            return await self._clients[home].generate(request)
        finally:
            self._open[home] -= 1

    async def clear_caches(self) -> None:
        self._homes.clear()
        await self._generators.call(Generator.clear_cache)

    async def abort(self) -> None:
        await asyncio.gather(*(client.abort() for client in self._clients))
