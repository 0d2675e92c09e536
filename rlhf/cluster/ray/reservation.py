"""Reserves all of a run's pools as one placement group, so that two runs never each hold half."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlhf.cluster.bundles import Bundle, Resources, can_fit, cut, describe_need, describe_nodes
from rlhf.cluster.faults import NoRoom, WorkerLost
from rlhf.cluster.group import THIS_MACHINE
from rlhf.cluster.ray.autoscaler import may_add_nodes
from rlhf.errors import InputError
from rlhf.recipe.cluster import PoolSettings

_JOINING_SECONDS = 15  # a cluster that was just started may still be gaining nodes
_POLL_SECONDS, _REPORT_SECONDS = 2, 60


@dataclass(frozen=True)
class Reservation:
    """A placement group that Ray has granted for a run's pools, with its bundles' nodes and GPU ids."""

    group: PlacementGroup
    bundles: list[Bundle]
    node_ids: frozenset[str]
    nodes: list[Resources]  # the totals of each bundle's node
    gpu_ids: list[list[str]]  # of each bundle

    def strategy(self, bundle: int) -> PlacementGroupSchedulingStrategy:
        """The scheduling strategy that puts an actor in that bundle."""
        return PlacementGroupSchedulingStrategy(self.group, bundle)


@contextmanager
def reserve(
    own_gpus: int,
    wait_seconds: float,
    say: Callable[[str], None],
    pools: dict[str, PoolSettings],
    again: bool,
) -> Iterator[Reservation]:
    """Without pools, it takes `own_gpus` on the controller's node, if Ray has any there.

    A run that reserves `again` has fitted once, so it waits for a lost node to come back.
    """
    bundles = cut(pools, _nodes()) if pools else [_this_machine(own_gpus)]
    stated = any(pool.nodes for pool in pools.values())
    # Ray has one strategy for a whole group, so `nodes` is binding only where there is one pool.
    strategy = "PACK" if not stated else "STRICT_SPREAD" if len(pools) == 1 else "SPREAD"
    group = ray.util.placement_group([bundle.resources for bundle in bundles], strategy)
    try:
        _wait(group, bundles, strategy == "STRICT_SPREAD", wait_seconds, say, again)
        totals = {node["NodeID"]: node["Resources"] for node in ray.nodes()}
        where = ray.util.placement_group_table(group)["bundles_to_node_id"]
        nodes = [totals[where[index]] for index in range(len(bundles))]
        gpu_ids = _gpu_ids(group, bundles, wait_seconds)
        yield Reservation(group, bundles, frozenset(where.values()), nodes, gpu_ids)
    finally:
        ray.util.remove_placement_group(group)


def could_hold(pools: dict[str, PoolSettings]) -> bool:
    """Whether the nodes that are alive are enough, were they free."""
    return can_fit(cut(pools, _nodes()), _nodes(), apart=len(pools) == 1)


def _this_machine(gpus: int) -> Bundle:
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    resources = {f"node:{node['NodeManagerAddress']}": 0.001}
    return Bundle(THIS_MACHINE, resources | ({"GPU": gpus} if gpus and node["Resources"].get("GPU") else {}))


def _wait(
    group: PlacementGroup,
    bundles: list[Bundle],
    apart: bool,
    seconds: float,
    say: Callable[[str], None],
    again: bool,
) -> None:
    start, reports = time.monotonic(), 0
    need = describe_need(bundles) + (", each on a node of its own" if apart and bundles[1:] else "")
    while not group.wait(_POLL_SECONDS):
        waited, present = time.monotonic() - start, _nodes()
        fits = can_fit(bundles, present, apart)
        if not (fits or again or may_add_nodes(group)):
            if waited >= min(_JOINING_SECONDS, seconds):
                raise InputError(
                    f"This cluster can never hold the run. It needs {need}, and the nodes are "
                    f"{describe_nodes(present, bundles)}. Change the recipe's 'cluster', or add nodes."
                )
            continue
        cause = "a node in place of the lost one" if again else "the autoscaler to add nodes"
        cause = "other jobs to make room" if fits else cause
        free = describe_nodes([ray.available_resources()], bundles).removeprefix("1 x ")
        if waited >= seconds:
            raise NoRoom(
                f"Waited {seconds:g} s for {cause}. The run needs {need}; free in all: {free}. "
                "Try again later, or raise cluster.wait_seconds."
            )
        if waited >= reports * _REPORT_SECONDS:
            say(f"Waiting up to {seconds:g} s for {cause}. The run needs {need}; free in all: {free}.")
            reports += 1


def _nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _gpu_ids(group: PlacementGroup, bundles: list[Bundle], seconds: float) -> list[list[str]]:
    """Workers are told their GPUs, and claim none from Ray: colocated ones must land on the very same."""
    asked, task = {}, ray.remote(_assigned_gpus)
    for index, bundle in enumerate(bundles):
        if bundle.gpus:
            place = PlacementGroupSchedulingStrategy(group, index)
            asked[index] = task.options(num_cpus=0, num_gpus=bundle.gpus, scheduling_strategy=place).remote()
    try:
        found = dict(zip(asked, ray.get(list(asked.values()), timeout=max(seconds, 60)), strict=True))
    except ray.exceptions.RayError as error:
        raise WorkerLost(
            "reservation", f"Ray could not start a process on the reserved nodes.\n{error}"
        ) from None
    return [found.get(index, []) for index in range(len(bundles))]


def _assigned_gpus() -> list[str]:
    """Asks Ray, which can be told to leave CUDA_VISIBLE_DEVICES alone. Neighbouring GPUs stay neighbours."""
    ids = ray.get_runtime_context().get_accelerator_ids()["GPU"]
    return sorted(ids, key=lambda each: (len(each), each))
