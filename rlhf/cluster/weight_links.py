"""Sets up the direct route from the learners to each generator, or gives it up for the object store."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from rlhf.cluster.group import WorkerGroup
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner
from rlhf.models.transfer.links import Link, LinkFailed


@dataclass
class WeightLinks:
    """Knows by which names the learners reach each generator's ranks."""

    learners: WorkerGroup[Learner]
    ranks: int  # of one replica
    shares_memory: bool  # the generators are on the learners' GPUs
    timeout_seconds: float
    warn: Callable[[str], None]
    folder: str = ""  # that all workers see, where they are on one machine
    work: bool = True  # until a probe fails
    _linked: dict[int, tuple[WorkerGroup[Generator], list[str]]] = field(default_factory=dict)  # by replica

    async def connect(self, replica: int, generator: WorkerGroup[Generator]) -> None:
        """Links a generator that has no link yet. The replicas take the learners' ranks in turn."""
        if replica in self._linked and (earlier := self._linked[replica][0]) is not generator:
            await self.drop(replica, earlier)
        if not self.work or replica in self._linked:
            return
        members = self.learners.members
        try:
            if self.shares_memory:
                offers = await asyncio.gather(*(each.call(Learner.offer_memory) for each in members))
                link = Link(probes={device: handle for each in offers for device, handle in each.items()})
            else:
                sender = members[replica % len(members)]
                link = await sender.call(Learner.invite, self.ranks, self.timeout_seconds, self.folder)
            self._linked[replica] = generator, await generator.call(Generator.connect, link)
        except LinkFailed as error:
            if self.work:
                route = "CUDA IPC" if self.shares_memory else "broadcast"
                self.warn(
                    f"Weight sync by {route} failed its probe ({error}). Weights go through Ray's "
                    "object store, which is slower. Set cluster.weight_sync=object_store to skip the probe."
                )
            self.work = False

    def names(self, generators: list[WorkerGroup[Generator]]) -> list[str]:
        """The names of those generators' ranks. There are none once the direct route is given up."""
        linked = self._linked.values() if self.work else ()
        return sorted({name for generator, names in linked if generator in generators for name in names})

    async def drop(self, replica: int, generator: WorkerGroup[Generator]) -> None:
        """Forgets a generator that was lost."""
        if replica in self._linked and self._linked[replica][0] is generator:
            await self.learners.call(Learner.drop_links, self._linked.pop(replica)[1])
