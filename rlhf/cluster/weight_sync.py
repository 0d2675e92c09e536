"""Moves a version of the policy from the learners to every generator, a bucket at a time.

A bucket goes directly, by broadcast or CUDA IPC, and the controller passes on only its manifest. Without
such a link it goes through Ray's object store. Either way one bucket is made while the one before it is
loaded. Under --local the native engine copies from the learner's tensors.
"""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from functools import partial

from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.faults import WorkerLost
from rlhf.cluster.group import Handle, WorkerGroup
from rlhf.cluster.supervisor import WorkerSupervisor, call_all
from rlhf.cluster.weight_links import WeightLinks
from rlhf.errors import RunError
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner
from rlhf.models.weights import Form, Weights

_Replica = WorkerGroup[Generator]


@dataclass
class WeightSync:
    """Sends each new version of the policy's weights to every generator."""

    learners: WorkerGroup[Learner] | None  # None in one-copy mode, where only the version moves
    role: str
    colocation: ColocationScheduler  # of the learners' pool
    generators: list[WorkerSupervisor[Generator]]
    bucket_bytes: int
    form: Form
    links: WeightLinks | None = None
    in_background: bool = False  # the learners go on once the last bucket is made
    is_complete: bool = False  # a sync holds every weight of the generator's model
    version: int | None = None
    catch_ups: int = 0  # of generators that replaced lost ones
    _sending: asyncio.Task[None] | None = None
    _one_sync: asyncio.Lock = field(default_factory=asyncio.Lock)

    def __post_init__(self) -> None:
        for replica, each in enumerate(self.generators):
            each.prepare = partial(self._catch_up, replica)

    async def send(self, version: int) -> None:
        """Gives every generator the policy's present weights, under this version."""
        await self.synced()
        self.version, copied = version, asyncio.get_running_loop().create_future()
        self._sending = asyncio.create_task(self._send(version, copied))
        await asyncio.wait([self._sending, copied], return_when=asyncio.FIRST_COMPLETED)
        if self._sending.done() or not self.in_background:
            await self.synced()
        is_cheap = self.is_complete and self.links is not None and self.links.work
        self.colocation.refill = partial(self.send, version) if is_cheap else None

    async def synced(self) -> None:
        """Waits until every generator holds the version that was sent last."""
        if self._sending is not None:
            await asyncio.shield(self._sending)

    async def close(self) -> None:
        """Abandons a sync that is under way."""
        if self._sending is not None:
            self._sending.cancel()
            await asyncio.gather(self._sending, return_exceptions=True)

    async def _send(self, version: int, copied: asyncio.Future[None]) -> None:
        if self.learners is None:
            only_version = Weights.of({}, version)
            _confirm(version, await call_all(self.generators, Generator.load_weights, only_version))
            return
        present = {replica: await each.ready() for replica, each in enumerate(self.generators)}
        async with self._one_sync:
            lost = await self._send_buckets(version, present, copied)
        # A generator that replaces a lost one is sent all of it when it starts.
        await asyncio.gather(*(self.generators[n].recover(present[n], loss) for n, loss in lost.items()))

    async def _catch_up(self, replica: int, restart: _Replica) -> None:
        """In the middle of a step the weights are ahead of their version, which overstates only their age."""
        async with self._one_sync:
            if self.version is not None:
                for loss in (await self._send_buckets(self.version, {replica: restart})).values():
                    raise loss
            self.catch_ups += 1

    async def _send_buckets(
        self, version: int, present: dict[int, _Replica], copied: asyncio.Future[None] | None = None
    ) -> dict[int, WorkerLost]:
        """Returns the replicas that were lost on the way. The others get every bucket without delay."""
        assert self.learners is not None
        lost: dict[int, WorkerLost] = {}

        async def unless_lost(replica: int, call: Awaitable[int | None]) -> int | None:
            try:
                return await call
            except WorkerLost as loss:
                if loss.worker is not present[replica]:
                    raise
                lost[replica] = loss
                if self.links is not None:
                    await self.links.drop(replica, present[replica])
                return version

        async def deliver(bucket: Handle[Weights] | Weights) -> list[int | None]:
            living = present.keys() - lost.keys()
            return await asyncio.gather(*(unless_lost(n, _load(present[n], bucket)) for n in living))

        if (links := self.links) is not None:
            current = [n for n, each in present.items() if each is self.generators[n].worker]
            await asyncio.gather(*(unless_lost(n, links.connect(n, present[n])) for n in current))
        buckets = await self.learners.call(Learner.buckets, self.role, self.bucket_bytes)
        make = partial(self._make, version, buckets, list(present.values()))
        bucket = await make(0)
        for following in range(1, len(buckets)):
            bucket, _ = await asyncio.gather(make(following), deliver(bucket))
        if copied is not None:
            copied.set_result(None)
        _confirm(version, await deliver(bucket))
        return lost

    async def _make(
        self, version: int, buckets: list[list[str]], generators: list[_Replica], index: int
    ) -> Handle[Weights] | Weights:
        assert self.learners is not None
        members, arguments = self.learners.members, (self.role, version, buckets, index, self.form)
        if receivers := self.links.names(generators) if self.links else []:
            sent = (one.call(Learner.weights, *arguments, receivers) for one in members)
            return Weights.merged(await self.colocation.call_learners(sent, wake=False))
        held = (one.hold(Learner.weights, *arguments) for one in members)
        return (await self.colocation.call_learners(held, wake=False))[0]


def _load(generator: _Replica, bucket: Handle[Weights] | Weights) -> Awaitable[int | None]:
    if isinstance(bucket, Handle):
        return generator.receive(Generator.load_weights, bucket)
    return generator.call(Generator.load_weights, bucket)


def _confirm(version: int, held: list[int | None]) -> None:
    for each in held:
        if each != version:
            raise RunError(f"A generator holds version {each} after {version} was sent. Resume the run.")
