"""Keeps a worker's seat filled. It is for workers that hold nothing which cannot be made again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

from rlhf.cluster.faults import Allowance, NodeLost, WorkerLost
from rlhf.cluster.group import WorkerGroup

Role = TypeVar("Role")
Result = TypeVar("Result")
Work = Callable[[WorkerGroup[Role]], Awaitable[Result]]


class Replaced(Exception):
    """The work was lost with its worker, and another is ready."""


class Keeper(Generic[Role]):
    def __init__(self, worker: WorkerGroup[Role], allowance: Allowance | None = None) -> None:
        """Without an allowance, the worker's loss is passed on."""
        self.worker, self._allowance = worker, allowance
        self.prepare: Work[Role, None] | None = None  # brings a successor up to date
        self._replacing: asyncio.Task[None] | None = None

    async def ready(self) -> WorkerGroup[Role]:
        while self._replacing is not None:
            await asyncio.shield(self._replacing)
        return self.worker

    async def attempt(self, work: Work[Role, Result]) -> Result:
        """However many calls fail with one worker, it is replaced once."""
        worker = await self.ready()
        try:
            return await work(worker)
        except WorkerLost as loss:
            if self._allowance is None or loss.worker is not worker:
                raise
            if worker is self.worker and self._replacing is None:
                self._replacing = asyncio.create_task(self._replace(loss, self._allowance))
            await self.ready()
            raise Replaced(str(loss).partition("\n")[0]) from None

    async def insist(self, work: Work[Role, Result]) -> Result:
        """Does the work again on each successor, as far as the allowance goes."""
        while True:
            with suppress(Replaced):
                return await self.attempt(work)

    def close(self) -> None:
        """From now on nobody is replaced."""
        if self._replacing is not None:
            self._replacing.cancel()
        self._allowance, self._replacing = None, None

    async def _replace(self, loss: WorkerLost, allowance: Allowance) -> None:
        """If this fails it stays in `_replacing`, so that every later call gets the same error."""
        while True:
            allowance.spend(loss, "Replacing it")
            try:
                self.worker = await self.worker.successor()
                if self.prepare is not None:
                    await self.prepare(self.worker)
            except WorkerLost as another:
                if isinstance(another, NodeLost) or another.name != loss.name:
                    raise
                loss = another
            else:
                self._replacing = None
                return


async def on_all(keepers: list[Keeper[Role]], work: Work[Role, Result]) -> list[Result]:
    return await asyncio.gather(*(each.insist(work) for each in keepers))
