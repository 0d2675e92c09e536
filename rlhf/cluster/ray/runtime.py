"""The default runtime: every worker is a nameless Ray actor in the run's reservation."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray import cloudpickle

from rlhf.cluster.bundles import assign_bundles
from rlhf.cluster.faults import NodeLost
from rlhf.cluster.group import THIS_MACHINE, ResourceSpec
from rlhf.cluster.ray.group import Actor, RayGroup
from rlhf.cluster.ray.host import Host, library_versions
from rlhf.cluster.ray.reservation import Reservation, could_hold
from rlhf.errors import InputError
from rlhf.recipe.cluster import PoolSettings

# Every open episode has a call waiting, and Ray would keep a record of each call for its dashboard.
_ACTOR: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 10**6, "enable_task_events": False}
_TICK_SECONDS = 1


@dataclass(frozen=True)
class _Place:
    name: str
    bundle: int
    gpus: range
    threads: int


@dataclass
class RayRuntime:
    """Starts each worker as a Ray actor in the run's reservation."""

    # Its second argument says whether the run has had a reservation before.
    reserve: Callable[[dict[str, PoolSettings], bool], AbstractContextManager[Reservation]]
    pools: dict[str, PoolSettings]
    environment: dict[str, str]
    own_threads: int
    timeout_seconds: float
    hang_seconds: float
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._held = ExitStack()
        self._reservation = self._held.enter_context(self.reserve(self.pools, False))
        self._started: dict[str, Actor] = {}
        self._pings: dict[Actor, tuple[Any, int]] = {}  # the unanswered one, and for how many ticks

    async def start(
        self, name: str, resources: ResourceSpec, role: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> RayGroup:
        assigned = assign_bundles(name, resources, self._reservation.bundles)
        neighbours, places = Counter(bundle for bundle, _ in assigned), []
        for rank, (bundle, gpus) in enumerate(assigned):
            threads = max(1, self._cores(bundle) // (neighbours[bundle] * (1 + resources.overlaps)))
            places.append(_Place(f"{name} (rank {rank})" if assigned[1:] else name, bundle, gpus, threads))
        return await self._start(name, resources, places, partial(role, *args, **kwargs))

    async def watch(self) -> None:
        """Ticks are counted in place of seconds, so that a busy controller takes nobody for hung."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.check_nodes()
            for actor, (ping, ticks) in list(self._pings.items()):
                if ping is None or ray.wait([ping], timeout=0)[0]:
                    self._pings[actor] = actor.handle.ping.remote(), 0
                elif ticks * _TICK_SECONDS < self.hang_seconds:
                    self._pings[actor] = ping, ticks + 1
                else:
                    actor.fate = f"hung for {self.hang_seconds:g} s (recovery.hang_seconds)."
                    self._end(actor)

    def check_nodes(self) -> None:
        """Raises if a node of the reservation has been lost."""
        for node in ray.nodes():
            if not node["Alive"] and node["NodeID"] in self._reservation.node_ids:
                reason = node.get("DeathReasonMessage") or "no reason was given"
                raise NodeLost(f"The node {node['NodeManagerAddress']} was lost: {reason}.")

    def could_hold(self, pools: dict[str, PoolSettings]) -> bool:
        return could_hold(pools)

    def renew(self, pools: dict[str, PoolSettings]) -> None:
        self.close()
        self._reservation = self._held.enter_context(self.reserve(pools, True))

    def close(self) -> None:
        while self._started:
            self._end(self._started.popitem()[1])
        self._held.close()

    async def _start(
        self, name: str, resources: ResourceSpec, places: list[_Place], role: Callable[[], Any]
    ) -> RayGroup:
        actors, preparing = [], []
        for place in places:
            if place.name in self._started:
                self._end(self._started[place.name])
            strategy = self._reservation.strategy(place.bundle)
            handle: Any = ray.remote(Host).options(**_ACTOR, scheduling_strategy=strategy).remote()
            restart = partial(self._start, place.name, resources, [place], role)
            actors.append(Actor(place.name, handle, restart))
            self._started[place.name] = actors[-1]
            gpus = ",".join(self._reservation.gpu_ids[place.bundle][gpu] for gpu in place.gpus)
            environment = self.environment | {"CUDA_VISIBLE_DEVICES": gpus}
            preparing.append(handle.prepare.remote(environment, place.threads))
        group = RayGroup(name, actors, self.timeout_seconds, self.check_nodes)
        nodes = dict(await group.wait(preparing, "starting"))
        for address, versions in nodes.items():
            _check_versions(address, versions)
        if resources.pool != THIS_MACHINE:
            self.say(f"{name:<10} runs on {', '.join(sorted(nodes))}")
        if resources.collective:
            await self._connect(group)
        pickled = cloudpickle.dumps(role)
        await group.wait([each.handle.build.remote(pickled) for each in actors], "loading")
        self._pings |= dict.fromkeys(actors if resources.is_async else (), (None, 0))
        return group

    async def _connect(self, group: RayGroup) -> None:
        actors = group.actors
        for each in actors:
            each.peers = actors
        (point,) = await group.wait([actors[0].handle.listen.remote()], "starting")
        joining = [
            each.handle.join.remote(point, rank, len(actors), self.timeout_seconds)
            for rank, each in enumerate(actors)
        ]
        await group.wait(joining, "connecting its workers")

    def _cores(self, index: int) -> int:
        """The groups in a pool alternate, so each may use all of its cores."""
        bundle, node = self._reservation.bundles[index], self._reservation.nodes[index]
        if bundle.pool == THIS_MACHINE:  # Ray's count knows a container's quota, which torch's does not
            return int(min(self.own_threads, node.get("CPU", self.own_threads)))
        return int(bundle.resources.get("CPU") or node.get("CPU", 1) * bundle.gpus / node["GPU"])

    def _end(self, actor: Actor) -> None:
        self._pings.pop(actor, None)
        ray.kill(actor.handle)


def _check_versions(address: str, theirs: dict[str, str]) -> None:
    for library, ours in library_versions().items():
        if theirs[library] != ours:
            raise InputError(
                f"The node {address} has {library} {theirs[library]}, and the controller has {ours}. "
                "Install the same versions on every node."
            )
