"""Who may use a pool's devices. Generators and learners there sleep and wake in turn, unless they overlap."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rlhf.cluster.group import WorkerGroup
from rlhf.cluster.keeper import Keeper, on_all
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner


@dataclass
class Turns:
    """A sleeping learner keeps its weights on the device, so it can send them in the generator's turn."""

    generators: list[Keeper[Generator]] = field(default_factory=list)  # none if nobody has to sleep
    learners: list[WorkerGroup[Learner]] = field(default_factory=list)
    # Ranks must make their calls in one order, and Ray does not promise that for calls that overlap.
    one_call: asyncio.Lock = field(default_factory=asyncio.Lock)
    _generating: bool | None = None
    _switching: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def to_generate(self) -> None:
        if self.generators:
            await asyncio.shield(self._switch(generating=True))

    async def to_learn(self) -> None:
        if self.generators:
            await asyncio.shield(self._switch(generating=False))

    @asynccontextmanager
    async def learning(self) -> AsyncIterator[None]:
        await self.to_learn()
        async with self.one_call:
            yield

    async def _switch(self, generating: bool) -> None:
        """Shielded, since Ctrl-C must not leave one side half awake before the checkpoint is saved."""
        async with self._switching:
            if self._generating == generating:
                return
            if generating:
                await asyncio.gather(*(each.call(Learner.sleep) for each in self.learners))
                await on_all(self.generators, lambda one: one.call(Generator.wake))
            else:
                await on_all(self.generators, lambda one: one.call(Generator.sleep))
                await asyncio.gather(*(each.call(Learner.wake) for each in self.learners))
            self._generating = generating
