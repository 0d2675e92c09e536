"""Lets each episode await its own reply, while requests and replies travel in batches."""

import asyncio
import itertools

from rlhf.cluster.group import WorkerGroup
from rlhf.cluster.turns import Turns
from rlhf.episode import Reply
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Request


class GeneratorClient:
    """Requests made in one turn of the event loop are admitted together and in order.

    Rounding depends on the shape of a batch, so that is what makes a run repeatable.
    """

    def __init__(self, replica: WorkerGroup[Generator], turns: Turns) -> None:
        self._generator, self._turns = replica, turns
        self._ids = itertools.count()
        self._unsent: dict[int, Request] = {}
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._collecting = False

    async def generate(self, request: Request) -> Reply:
        if not self._unsent:
            task = asyncio.create_task(self._send_and_collect())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        request_id = next(self._ids)
        self._unsent[request_id] = request
        reply = self._replies[request_id] = asyncio.get_running_loop().create_future()
        return await reply

    async def abort(self) -> None:
        """Frees the generator after the episodes that waited for it were cancelled."""
        for task in self._tasks:
            task.cancel()
        self._unsent.clear()
        self._replies.clear()
        await self._generator.call(Generator.abort)

    async def _send_and_collect(self) -> None:
        requests, self._unsent = self._unsent, {}
        try:
            await self._turns.to_generate()
            await self._generator.call(Generator.submit, requests)
            if not self._collecting:
                await self._collect()
        except Exception as error:
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(error)
            self._replies.clear()

    async def _collect(self) -> None:
        self._collecting = True
        try:
            while self._replies:
                for request_id, reply in (await self._generator.call(Generator.collect)).items():
                    waiting = self._replies.pop(request_id, None)
                    if waiting is not None and not waiting.done():
                        waiting.set_result(reply)
        finally:
            self._collecting = False
