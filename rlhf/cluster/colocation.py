"""Colocation: generators and learners that share devices sleep and wake alternately, unless they overlap."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from rlhf.cluster.group import WorkerGroup
from rlhf.cluster.supervisor import WorkerSupervisor, call_all
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner

Result = TypeVar("Result")


@dataclass
class ColocationScheduler:
    """Switches shared devices between generating and learning.

    A sleeping learner keeps its weights on the device, so it can send them while the generator is awake.
    """

    generators: list[WorkerSupervisor[Generator]] = field(default_factory=list)  # none if nobody has to sleep
    learners: list[WorkerGroup[Learner]] = field(default_factory=list)
    # Sends all the weights again. With it, sleeping generators need no copy of them on the host.
    refill: Callable[[], Awaitable[None]] | None = None
    _one_call: asyncio.Lock = field(default_factory=asyncio.Lock)
    _generating: bool | None = None
    _owed: Callable[[], Awaitable[None]] | None = None  # the refill that the last sleep counted on
    _switching: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def to_generate(self, sync_follows: bool = False) -> None:
        """Gives the shared GPUs to the generators."""
        if self.generators:
            await asyncio.shield(self._switch(generating=True, sync_follows=sync_follows))

    async def to_learn(self) -> None:
        """Gives the shared GPUs to the learners."""
        if self.generators:
            await asyncio.shield(self._switch(generating=False))

    async def call_learners(self, calls: Iterable[Awaitable[Result]], wake: bool = True) -> list[Result]:
        """Makes one call to each of a group's ranks, once the learners are awake.

        Ranks must make their calls in one order, and Ray does not promise that for calls that overlap.
        So the next ones wait until these have ended, even if their caller was cancelled.
        """
        if wake:
            await self.to_learn()
        await self._one_call.acquire()
        running = asyncio.gather(*calls)
        running.add_done_callback(self._let_next_in)
        return await asyncio.shield(running)

    async def give_up_generators(self) -> None:
        """Leaves the GPUs to the learners for good."""
        self.generators = []
        await asyncio.gather(*(each.call(Learner.wake) for each in self.learners))

    def _let_next_in(self, ended: asyncio.Future[Result]) -> None:
        self._one_call.release()
        if not ended.cancelled():
            ended.exception()  # nobody may be left to fetch it

    async def _switch(self, generating: bool, sync_follows: bool = False) -> None:
        """Shielded, since Ctrl-C must not leave one side half awake before the checkpoint is saved."""
        async with self._switching:
            if self._generating == generating:
                return
            if generating:
                await asyncio.gather(*(each.call(Learner.sleep) for each in self.learners))
                await call_all(self.generators, Generator.wake)
                if self._owed is not None and not sync_follows:
                    await self._owed()
            else:
                self._owed = self.refill
                await call_all(self.generators, Generator.sleep, self._owed is None)
                await asyncio.gather(*(each.call(Learner.wake) for each in self.learners))
            self._generating = generating
