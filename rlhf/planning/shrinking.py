"""The plans with which a run can go on when nodes are lost for good."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlhf.errors import InputError
from rlhf.planning.device_placement import GENERATOR, place_devices
from rlhf.planning.plan import Plan
from rlhf.recipe.cluster import ClusterSettings


def smaller_plans(plan: Plan) -> Iterator[Plan]:
    """Yields the plans on fewer nodes in which the roles fit, the largest first, down to `min_nodes`."""
    pools = plan.placement.cluster.pools
    sizes = [range(each.nodes or 1, (each.min_nodes or each.nodes or 1) - 1, -1) for each in pools.values()]
    for nodes in sorted(itertools.product(*sizes), key=sum, reverse=True)[1:]:
        recipe = plan.recipe.model_copy(
            update={"cluster": _scaled(plan, dict(zip(pools, nodes, strict=True)))}
        )
        with suppress(InputError):
            yield replace(
                plan, recipe=recipe, placement=place_devices(recipe, plan.assignment, plan.generates, False)
            )


def _scaled(plan: Plan, nodes: dict[str, int]) -> ClusterSettings:
    """A node keeps its devices, and counts of workers that the recipe states shrink with their pool."""
    cluster, update = plan.placement.cluster, dict[str, Any]()

    def scaled(count: int, pool: str) -> int:
        return count * nodes[pool] // (cluster.pools[pool].nodes or 1)

    update["pools"] = {
        name: pool.model_copy(
            update={
                "gpus": scaled(pool.gpus, name),
                "cpus": scaled(pool.cpus, name),
                "nodes": pool.nodes and nodes[name],
            }
        )
        for name, pool in cluster.pools.items()
    }
    for group, resources in plan.placement.resources.items():
        section, key = (
            ("generator", "replicas") if group == GENERATOR else (plan.placement.sections[group], "workers")
        )
        if count := getattr(settings := getattr(cluster, section), key):
            update[section] = settings.model_copy(update={key: max(scaled(count, resources.pool), 1)})
    return cluster.model_copy(update=update)
