"""Moves a version of the policy from the learners to every generator.

Buckets go through Ray's object store, from the first learner to each generator's node. The controller
holds only references, and at most two buckets exist at a time: one being made, one being loaded.
Under --local the native engine copies them from the learner's tensors, and nothing leaves the device.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.group import Handle, WorkerGroup
from rlhf.cluster.supervisor import Replaced, WorkerSupervisor, call_all
from rlhf.errors import RunError
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner
from rlhf.models.weights import Weights


@dataclass
class WeightSync:
    """Sends each new version of the policy's weights to every generator."""

    learners: WorkerGroup[Learner] | None  # None in one-copy mode, where only the version moves
    role: str
    colocation: ColocationScheduler  # of the learners' pool
    generators: list[WorkerSupervisor[Generator]]
    bucket_bytes: int
    saved_form: bool  # vLLM knows whole weights by the names in the model's files
    in_place: bool = False  # a native engine in the learner's process copies from the learner's tensors
    version: int | None = None

    def __post_init__(self) -> None:
        for each in self.generators:
            each.prepare = self._catch_up

    async def send(self, version: int) -> None:
        """Gives every generator the policy's present weights, under this version."""
        self.version = version
        if self.learners is None:
            only_version = Weights.of({}, version)
            _confirm(version, await call_all(self.generators, Generator.load_weights, only_version))
            return
        present = {each: await each.ready() for each in self.generators}

        async def deliver(supervisor: WorkerSupervisor[Generator], bucket: Handle[Weights]) -> int | None:
            with suppress(Replaced):
                async with supervisor.supervised() as generator:
                    if generator is present[supervisor]:
                        return await generator.receive(Generator.load_weights, bucket)
            return version  # a restarted generator is sent all of it when it starts

        await self._send_buckets(version, lambda bucket: [deliver(each, bucket) for each in present])

    async def _catch_up(self, restart: WorkerGroup[Generator]) -> None:
        """In the middle of a step the weights are ahead of their version, which overstates only their age."""
        if self.version is not None:
            await self._send_buckets(
                self.version, lambda bucket: [restart.receive(Generator.load_weights, bucket)]
            )

    async def _send_buckets(
        self, version: int, deliver: Callable[[Handle[Weights]], list[Awaitable[int | None]]]
    ) -> None:
        learners = self.learners
        assert learners is not None
        buckets = await learners.call(Learner.buckets, self.role, self.bucket_bytes)

        async def make(index: int) -> Handle[Weights]:
            arguments = self.role, version, buckets, index, self.saved_form, self.in_place
            calls = (one.hold(Learner.weights, *arguments) for one in learners.members)
            return (await self.colocation.call_learners(calls, wake=False))[0]

        bucket = await make(0)
        for following in range(1, len(buckets)):
            bucket, _ = await asyncio.gather(make(following), asyncio.gather(*deliver(bucket)))
        _confirm(version, await asyncio.gather(*deliver(bucket)))


def _confirm(version: int, held: list[int | None]) -> None:
    for each in held:
        if each != version:
            raise RunError(f"A generator holds version {each} after {version} was sent. Resume the run.")
