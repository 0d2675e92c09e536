"""Spreads requests over the generator's replicas. Each awaits its own reply, but they travel in batches."""

import asyncio
import itertools
from contextlib import suppress

from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.group import WorkerGroup
from rlhf.cluster.supervisor import Replaced, WorkerSupervisor, call_all
from rlhf.concurrency import task_group
from rlhf.episode import Reply
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Request


class GeneratorClient:
    """Sends requests to one replica of the generator, and hands each its reply.

    Requests made in one pass of the event loop are admitted together and in order. Rounding depends on the
    shape of a batch, so that is what makes a run repeatable. A restarted generator is sent all open requests.
    """

    def __init__(self, replica: WorkerSupervisor[Generator], colocation: ColocationScheduler) -> None:
        self._replica, self._colocation, self._ids = replica, colocation, itertools.count()
        self.open: dict[int, tuple[Request, asyncio.Future[Reply]]] = {}
        self._unsent: dict[int, Request] = {}
        self._changed = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    def generate(self, request: Request) -> asyncio.Future[Reply]:
        """Queues the request at once."""
        request_id, reply = next(self._ids), asyncio.get_running_loop().create_future()
        self.open[request_id], self._unsent[request_id] = (request, reply), request
        self._changed.set()
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return reply

    def close(self) -> None:
        """Stops sending and receiving."""
        if self._serving is not None:
            self._serving.cancel()

    async def _serve(self) -> None:
        try:
            while self.open:
                await self._colocation.to_generate()
                with suppress(Replaced):
                    await self._exchange()
        except Exception as error:
            for _, reply in self.open.values():
                if not reply.done():
                    reply.set_exception(error)
            self.open.clear()

    async def _exchange(self) -> None:
        """Sends requests until none is open. It starts with a generator that has none of them."""
        async with self._replica.supervised() as generator, task_group() as tasks:
            self._unsent = {request_id: request for request_id, (request, _) in self.open.items()}
            receiving = tasks.create_task(self._receive(generator))
            while not receiving.done():
                self._changed.clear()
                requests, self._unsent = self._unsent, {}
                await generator.call(Generator.submit, requests)
                await self._changed.wait()

    async def _receive(self, generator: WorkerGroup[Generator]) -> None:
        while self.open:
            for request_id, reply in (await generator.call(Generator.collect)).items():
                if not (waiting := self.open.pop(request_id)[1]).done():
                    waiting.set_result(reply)
        self._changed.set()


class Router:
    """Chooses the replica for each request, so that a group's samples and turns share one KV cache."""

    def __init__(self, replicas: list[WorkerSupervisor[Generator]], colocation: ColocationScheduler) -> None:
        self._replicas = replicas
        self._clients = [GeneratorClient(replica, colocation) for replica in replicas]
        self._homes: dict[int, GeneratorClient] = {}

    def replica_for(self, group: int) -> GeneratorClient:
        """The one that holds the group's prefix. A new group gets the one with the fewest requests open."""
        return self._homes.setdefault(group, min(self._clients, key=lambda each: len(each.open)))

    async def generate_round_robin(self, request: Request, number: int) -> Reply:
        """Sends the request to replica `number % replicas`."""
        return await self._clients[number % len(self._clients)].generate(request)

    def forget_homes(self) -> None:
        """Lets every group choose again, for when no replica holds any prefix."""
        self._homes.clear()

    async def clear_caches(self) -> None:
        """Empties every replica's KV cache."""
        self.forget_homes()
        await call_all(self._replicas, Generator.clear_cache)

    async def abort(self) -> None:
        """Frees the generators after the episodes that waited for them were cancelled. Nothing may follow."""
        self.close()
        for each in self._replicas:
            each.close()
        await call_all(self._replicas, Generator.abort)

    def close(self) -> None:
        """Stops all traffic with the replicas."""
        for client in self._clients:
            client.close()
