"""Lets each episode await its own reply, while requests and replies travel in batches."""

import asyncio
import itertools

from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.group import WorkerGroup
from rlhf.cluster.supervisor import WorkerSupervisor
from rlhf.concurrency import first_error
from rlhf.episode import Reply
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Request


class GeneratorClient:
    """Requests made in one turn of the event loop are admitted together and in order.

    Rounding depends on the shape of a batch, so that is what makes a run repeatable.
    A restarted generator is sent every request that has had no reply.
    """

    def __init__(self, replica: WorkerSupervisor[Generator], colocation: ColocationScheduler) -> None:
        self._replica, self._colocation = replica, colocation
        self._ids = itertools.count()
        self._open: dict[int, tuple[Request, asyncio.Future[Reply]]] = {}
        self._unsent: dict[int, Request] = {}
        self._asked = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Reply:
        request_id, reply = next(self._ids), asyncio.get_running_loop().create_future()
        self._open[request_id], self._unsent[request_id] = (request, reply), request
        self._asked.set()
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await reply

    def close(self) -> None:
        if self._serving is not None:
            self._serving.cancel()

    async def _serve(self) -> None:
        try:
            while self._open:
                await self._colocation.to_generate()
                await self._replica.call_with_retry(self._exchange)
        except Exception as error:
            for _, reply in self._open.values():
                if not reply.done():
                    reply.set_exception(error)
            self._open.clear()

    async def _exchange(self, generator: WorkerGroup[Generator]) -> None:
        """Until no request is open. It starts with a generator that has none of them."""
        self._unsent = {request_id: request for request_id, (request, _) in self._open.items()}
        await self._submit(generator)
        with first_error():
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._keep_sending(generator))
                while self._open:
                    for request_id, reply in (await generator.call(Generator.collect)).items():
                        if not (waiting := self._open.pop(request_id)[1]).done():
                            waiting.set_result(reply)
                sending.cancel()

    async def _keep_sending(self, generator: WorkerGroup[Generator]) -> None:
        while await self._asked.wait():
            await self._submit(generator)

    async def _submit(self, generator: WorkerGroup[Generator]) -> None:
        self._asked.clear()
        requests, self._unsent = self._unsent, {}
        await generator.call(Generator.submit, requests)
