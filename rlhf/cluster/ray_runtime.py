"""The default runtime: every worker is a nameless Ray actor in the run's reservation."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rlhf.cluster.bundles import seat
from rlhf.cluster.group import THIS_MACHINE, Handle, Seats
from rlhf.cluster.host import Host, library_versions
from rlhf.cluster.reservation import Reservation
from rlhf.errors import InputError, RunError

_ACTOR: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 10**6}  # every open episode has a call waiting


@dataclass(eq=False)
class RayGroup:
    name: str
    actors: list[Any]
    timeout_seconds: float
    index: int = 0  # of the role, among those that its actors host

    @cached_property
    def members(self) -> list["RayGroup"]:
        if len(self.actors) == 1:
            return [self]
        return [
            replace(self, name=f"{self.name} (rank {n})", actors=[each]) for n, each in enumerate(self.actors)
        ]

    async def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls = [actor.run.remote(self.index, method, *args, **kwargs) for actor in self.actors]
        return (await self.wait(calls, method.__name__))[0]

    async def hold(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Handle[Any]:
        calls = [
            each.hold.options(num_returns=2).remote(self.index, method, *args, **kwargs)
            for each in self.actors
        ]
        await self.wait([done for done, _ in calls], method.__name__)
        return Handle(calls[0][1])

    async def receive(self, method: Callable[..., Any], handle: Handle[Any]) -> None:
        # Ray resolves a reference among the arguments in the worker that is called.
        await self.call(method, handle.reference)

    async def attach(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> "RayGroup":
        calls = [actor.attach.remote(self.index, build, *args, **kwargs) for actor in self.actors]
        return replace(self, index=(await self.wait(calls, "loading"))[0])

    async def wait(self, references: list[Any], action: str) -> list[Any]:
        """One worker's failure ends the wait, since the others may be waiting for that one."""
        try:
            async with asyncio.timeout(self.timeout_seconds):
                return await asyncio.gather(*references)
        except RayTaskError as error:
            if isinstance(error.cause, InputError | RunError | OSError):
                raise error.cause from None
            uncoloured = re.sub(r"\x1b\[\d+m", "", str(error))
            raise RunError(f"The {self.name} failed in {action}.\n{uncoloured}") from None
        except RayError as error:
            raise RunError(
                f"The {self.name} died in {action}; it may have run out of memory.\n{error}"
            ) from None
        except TimeoutError:
            raise RunError(
                f"The {self.name} did not finish {action} in {self.timeout_seconds:g} s. "
                "If it is only slow, raise train.timeout_seconds."
            ) from None


class RayRuntime:
    def __init__(
        self,
        reservation: Reservation,
        environment: dict[str, str],
        own_threads: int,
        timeout_seconds: float,
        say: Callable[[str], None],
    ) -> None:
        self._reservation, self._environment, self._say = reservation, environment, say
        self._own_threads, self._timeout_seconds = own_threads, timeout_seconds
        self._actors: list[Any] = []

    async def start(
        self, name: str, seats: Seats, role: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> RayGroup:
        reservation = self._reservation
        places = seat(name, seats, reservation.bundles)
        actors: list[Any] = [
            ray.remote(Host).options(**_ACTOR, scheduling_strategy=reservation.strategy(bundle)).remote()
            for bundle, _ in places
        ]
        self._actors += actors
        group, neighbours = RayGroup(name, actors, self._timeout_seconds), Counter(each for each, _ in places)
        preparing = []
        for actor, (bundle, gpus) in zip(actors, places, strict=True):
            visible = {"CUDA_VISIBLE_DEVICES": ",".join(reservation.gpu_ids[bundle][gpu] for gpu in gpus)}
            threads = max(1, self._cores(bundle) // neighbours[bundle])
            preparing.append(actor.prepare.remote(self._environment | visible, threads))
        nodes = dict(await group.wait(preparing, "starting"))
        for address, versions in nodes.items():
            _check_versions(address, versions)
        if seats.pool != THIS_MACHINE:
            self._say(f"{name:<10} runs on {', '.join(sorted(nodes))}")
        if seats.collective:
            (point,) = await group.wait([actors[0].listen.remote()], "starting")
            joining = [
                each.join.remote(point, n, len(actors), self._timeout_seconds)
                for n, each in enumerate(actors)
            ]
            await group.wait(joining, "connecting its workers")
        await group.wait([actor.build.remote(role, *args, **kwargs) for actor in actors], "loading")
        return group

    def _cores(self, index: int) -> int:
        """The groups in a pool take turns, so each may use all of its cores."""
        bundle, node = self._reservation.bundles[index], self._reservation.nodes[index]
        if bundle.pool == THIS_MACHINE:  # Ray's count knows a container's quota, which torch's does not
            return int(min(self._own_threads, node.get("CPU", self._own_threads)))
        return int(bundle.resources.get("CPU") or node.get("CPU", 1) * bundle.gpus / node["GPU"])

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def _check_versions(address: str, theirs: dict[str, str]) -> None:
    for library, ours in library_versions().items():
        if theirs[library] != ours:
            raise InputError(
                f"The node {address} has {library} {theirs[library]}, and the controller has {ours}. "
                "Install the same versions on every node."
            )
