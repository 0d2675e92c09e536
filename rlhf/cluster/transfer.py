"""Moves a version of the policy from the learners to every generator.

Buckets go through Ray's object store, from the first learner to each generator's node. The controller
holds only references, and at most two buckets exist at a time: one being made, one being loaded.
"""

import asyncio
from dataclasses import dataclass

from rlhf.cluster.group import WorkerGroup
from rlhf.errors import RunError
from rlhf.generation.generator import Generator
from rlhf.learning.learner import Learner
from rlhf.models.weights import Weights


@dataclass(frozen=True)
class Transfer:
    learners: WorkerGroup[Learner] | None  # None in one-copy mode, where only the version moves
    role: str
    generators: WorkerGroup[Generator]
    bucket_bytes: int
    saved_form: bool  # vLLM knows whole weights by the names in the model's files

    async def send(self, version: int) -> None:
        if self.learners is None:
            await self.generators.call(Generator.load_weights, Weights.of({}, version))
        else:
            await self._send_buckets(self.learners, version)
        for held in await asyncio.gather(*(each.call(Generator.version) for each in self.generators.members)):
            if held != version:
                raise RunError(f"A generator holds version {held} after {version} was sent. Resume the run.")

    async def _send_buckets(self, learners: WorkerGroup[Learner], version: int) -> None:
        buckets = await learners.call(Learner.buckets, self.role, self.bucket_bytes)
        bucket = await learners.hold(Learner.weights, self.role, version, buckets, 0, self.saved_form)
        for following in range(1, len(buckets)):
            bucket, _ = await asyncio.gather(
                learners.hold(Learner.weights, self.role, version, buckets, following, self.saved_form),
                self.generators.receive(Generator.load_weights, bucket),
            )
        await self.generators.receive(Generator.load_weights, bucket)
