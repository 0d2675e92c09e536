"""Generators and learners on the same devices sleep and wake in turn. Callers say whose turn it is."""

import asyncio
from dataclasses import dataclass, field

from rlhf.cluster.group import WorkerGroup
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner


@dataclass
class Turns:
    """A sleeping learner keeps its weights on the device, so it can send them in the generator's turn."""

    generator: WorkerGroup[Generator] | None = None  # None if it shares no device
    learners: list[WorkerGroup[Learner]] = field(default_factory=list)
    _generating: bool | None = None
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def to_generate(self) -> None:
        await asyncio.shield(self._switch(generating=True))

    async def to_learn(self) -> None:
        await asyncio.shield(self._switch(generating=False))

    async def _switch(self, generating: bool) -> None:
        """Shielded, since Ctrl-C must not leave one side half awake before the checkpoint is saved."""
        async with self._lock:
            if self.generator is None or self._generating == generating:
                return
            if generating:
                await asyncio.gather(*(each.call(Learner.sleep) for each in self.learners))
                await self.generator.call(Generator.wake)
            else:
                await self.generator.call(Generator.sleep)
                await asyncio.gather(*(each.call(Learner.wake) for each in self.learners))
            self._generating = generating
