"""Restarts lost generators and agent workers, which hold no state that cannot be rebuilt."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar

from rlhf.cluster.faults import NodeLost, RestartBudget, WorkerLost
from rlhf.cluster.group import WorkerGroup

Role = TypeVar("Role")


class Replaced(Exception):
    """The work was lost with its worker, and another is ready."""


class WorkerSupervisor(Generic[Role]):
    """Restarts a stateless worker when it is lost, and retries the calls that it had."""

    def __init__(self, worker: WorkerGroup[Role], restart_budget: RestartBudget | None = None) -> None:
        """Without a restart budget, the worker's loss is passed on."""
        self.worker, self._restart_budget = worker, restart_budget
        self.prepare: Callable[[WorkerGroup[Role]], Awaitable[None]] | None = None  # a restarted worker
        self._replacing: asyncio.Task[None] | None = None

    async def ready(self) -> WorkerGroup[Role]:
        """The worker, once any restart is over."""
        while self._replacing is not None:
            await asyncio.shield(self._replacing)
        return self.worker

    @asynccontextmanager
    async def supervised(self) -> AsyncIterator[WorkerGroup[Role]]:
        """Lends the worker, and raises Replaced if it is lost. It is replaced once for all its callers."""
        worker = await self.ready()
        try:
            yield worker
        except WorkerLost as loss:
            await self.recover(worker, loss)
            raise Replaced(str(loss).partition("\n")[0]) from None

    async def recover(self, worker: WorkerGroup[Role], loss: WorkerLost) -> None:
        """Waits until a worker that was lost has been replaced."""
        if self._restart_budget is None or loss.worker is not worker:
            raise loss
        if worker is self.worker and self._replacing is None:
            self._replacing = asyncio.create_task(self._replace(loss, self._restart_budget))
        await self.ready()

    async def call_with_retry(self, method: Callable[..., Any], *args: Any) -> Any:
        """Calls the method again after each restart, as far as the restart budget goes."""
        while True:
            with suppress(Replaced):
                async with self.supervised() as worker:
                    return await worker.call(method, *args)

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


async def call_all(
    workers: list[WorkerSupervisor[Role]], method: Callable[..., Any], *args: Any
) -> list[Any]:
    """Calls a method on every worker, with retries, and returns each one's result."""
    return await asyncio.gather(*(each.call_with_retry(method, *args) for each in workers))
