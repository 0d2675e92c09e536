"""Spreads requests over the generator's replicas."""

from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.generator_client import GeneratorClient
from rlhf.cluster.supervisor import WorkerSupervisor, on_all
from rlhf.episode import Reply
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Request


class Router:
    """A group's samples and their later turns go to the replica that holds their prefix.

    A new group goes to the replica with the fewest requests open.
    """

    def __init__(self, replicas: list[WorkerSupervisor[Generator]], colocation: ColocationScheduler) -> None:
        self._replicas = replicas
        self._clients = [GeneratorClient(replica, colocation) for replica in replicas]
        self._open = [0] * len(self._clients)
        self._homes: dict[int, int] = {}

    async def generate(self, request: Request, group: int) -> Reply:
        home = self._homes.setdefault(group, self._open.index(min(self._open)))
        self._open[home] += 1
        try:
            return await self._clients[home].generate(request)
        finally:
            self._open[home] -= 1

    async def generate_round_robin(self, request: Request, number: int) -> Reply:
        """Sends the request to replica `number % replicas`."""
        return await self._clients[number % len(self._clients)].generate(request)

    def forget_homes(self) -> None:
        """For when no replica holds any prefix."""
        self._homes.clear()

    async def clear_caches(self) -> None:
        self.forget_homes()
        await on_all(self._replicas, lambda one: one.call(Generator.clear_cache))

    async def abort(self) -> None:
        """Frees the generators after the episodes that waited for them were cancelled. Nothing may follow."""
        self.close()
        for each in self._replicas:
            each.close()
        await on_all(self._replicas, lambda one: one.call(Generator.abort))

    def close(self) -> None:
        for client in self._clients:
            client.close()
