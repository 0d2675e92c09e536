"""Cuts pools into bundles, each of which Ray reserves on one node, and assigns workers to them."""

from collections import Counter
from dataclasses import dataclass

from rlhf.cluster.group import ResourceSpec
from rlhf.errors import InputError
from rlhf.recipe.cluster import PoolSettings

Resources = dict[str, float]
_USUAL_NODE = 8  # devices, where no node is there to say


@dataclass(frozen=True)
class Bundle:
    """The part of a pool that Ray reserves on one node."""

    pool: str
    resources: Resources

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))


def cut(pools: dict[str, PoolSettings], nodes: list[Resources]) -> list[Bundle]:
    """The pools' bundles. One without `nodes` has as few equal parts as the largest suitable node allows."""
    bundles = []
    for name, pool in pools.items():
        device = "GPU" if pool.gpus else "CPU"
        suitable = [node for node in nodes if _has_room(node, pool.resources)]
        largest = int(max((node.get(device, 0) for node in suitable), default=0)) or _USUAL_NODE
        divisors = (count for count in range(1, pool.size + 1) if pool.size % count == 0)
        parts = pool.nodes or next(count for count in divisors if pool.size <= largest * count)
        amounts = {"GPU": pool.gpus / parts, "CPU": pool.cpus / parts, **pool.resources}
        bundles += [Bundle(name, {key: amount for key, amount in amounts.items() if amount})] * parts
    return bundles


def can_fit(bundles: list[Bundle], nodes: list[Resources], apart: bool) -> bool:
    """Whether they fit, the largest first and each on the tightest node. With `apart`, one to a node."""
    free = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda each: _size(each.resources), reverse=True):
        roomy = [node for node in free if _has_room(node, bundle.resources)]
        if not roomy:
            return False
        node = min(roomy, key=_size)
        node |= {key: node[key] - amount for key, amount in bundle.resources.items()}
        if apart:
            node.clear()
    return True


def assign_bundles(name: str, resources: ResourceSpec, bundles: list[Bundle]) -> list[tuple[int, range]]:
    """For each worker, its bundle and which of that bundle's GPUs it gets. Ranks fill node after node."""
    own = [index for index, bundle in enumerate(bundles) if bundle.pool == resources.pool]
    gpus = bundles[own[0]].gpus
    if not (gpus and resources.devices):
        return [(own[rank * len(own) // resources.workers], range(0)) for rank in range(resources.workers)]
    places = [
        (index, range(first, first + resources.devices))
        for index in own
        for first in range(0, gpus - resources.devices + 1, resources.devices)
    ]
    if len(places) < resources.workers:
        raise InputError(
            f"The {name} needs {resources.workers} x {resources.devices} GPUs, each set on one node, and "
            f"the pool '{resources.pool}' is {len(own)} x {gpus}. "
            "Lower tensor_parallel, or the number of replicas."
        )
    return places[: resources.workers]


def describe_need(bundles: list[Bundle]) -> str:
    """Says in words which resources these bundles ask for."""
    counts = Counter((bundle.pool, _describe(bundle.resources)) for bundle in bundles)
    return "; ".join(f"{count} x ({each}) for the pool '{pool}'" for (pool, each), count in counts.items())


def describe_nodes(nodes: list[Resources], bundles: list[Bundle]) -> str:
    """Says in words what the nodes have, of the kinds of resource that these bundles ask for."""
    kinds = dict.fromkeys(["GPU", "CPU", *(key for bundle in bundles for key in bundle.resources)])
    counts = Counter(_describe({kind: node.get(kind, 0) for kind in kinds}) for node in nodes)
    return ", ".join(f"{count} x ({each})" for each, count in counts.items())


def _describe(resources: Resources) -> str:
    return ", ".join(f"{n:g} {kind}" for kind, n in resources.items() if not kind.startswith("node:"))


def _has_room(node: Resources, needed: Resources) -> bool:
    return all(node.get(key, 0) >= amount - 1e-6 for key, amount in needed.items())


def _size(resources: Resources) -> tuple[float, float]:
    return resources.get("GPU", 0), resources.get("CPU", 0)
