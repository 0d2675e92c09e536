"""Restarts lost generators and agent workers, which hold no state that cannot be rebuilt."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

from rlhf.cluster.faults import NodeLost, RestartBudget, WorkerLost
from rlhf.cluster.group import WorkerGroup

Role = TypeVar("Role")
Result = TypeVar("Result")
Work = Callable[[WorkerGroup[Role]], Awaitable[Result]]


class Replaced(Exception):
    """The work was lost with its worker, and another is ready."""


class WorkerSupervisor(Generic[Role]):
    """Restarts a stateless worker when it is lost, and retries the calls that it had."""

    def __init__(self, worker: WorkerGroup[Role], restart_budget: RestartBudget | None = None) -> None:
        """Without a restart budget, the worker's loss is passed on."""
        self.worker, self._restart_budget = worker, restart_budget
        self.prepare: Work[Role, None] | None = None  # brings a restarted worker up to date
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
            if self._restart_budget is None or loss.worker is not worker:
                raise
            if worker is self.worker and self._replacing is None:
                self._replacing = asyncio.create_task(self._replace(loss, self._restart_budget))
            await self.ready()
            raise Replaced(str(loss).partition("\n")[0]) from None

    async def call_with_retry(self, work: Work[Role, Result]) -> Result:
        """Does the work again after each restart, as far as the restart budget goes."""
        while True:
            with suppress(Replaced):
                return await self.attempt(work)

    def close(self) -> None:
        """From now on nobody is replaced."""
        if self._replacing is not None:
            self._replacing.cancel()
        self._restart_budget, self._replacing = None, None

    async def _replace(self, loss: WorkerLost, restart_budget: RestartBudget) -> None:
        """If this fails it stays in `_replacing`, so that every later call gets the same error."""
        while True:
            restart_budget.spend(loss, "Replacing it")
            try:
                self.worker = await self.worker.restart()
                if self.prepare is not None:
                    await self.prepare(self.worker)
            except WorkerLost as another:
                if isinstance(another, NodeLost) or another.name != loss.name:
                    raise
                loss = another
            else:
                self._replacing = None
                return


async def on_all(supervisors: list[WorkerSupervisor[Role]], work: Work[Role, Result]) -> list[Result]:
    return await asyncio.gather(*(each.call_with_retry(work) for each in supervisors))
