"""Opens the runtime that the command asks for. Ray is imported only if that is Ray."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import torch

from rlhf.cluster.group import Runtime, Seats
from rlhf.cluster.local import LocalRuntime
from rlhf.cluster.ray_connection import connect
from rlhf.recipe.cluster import ClusterSettings


@contextmanager
def open_runtime(
    cluster: ClusterSettings | None, seats: list[Seats], timeout_seconds: float, say: Callable[[str], None]
) -> Iterator[Runtime]:
    """Without a `cluster`, everything stays in this process."""
    if cluster is None:
        yield LocalRuntime()
        return
    with connect() as environment:
        from rlhf.cluster.ray_runtime import RayRuntime
        from rlhf.cluster.reservation import reserve

        own_gpus = max(each.workers * each.devices for each in seats) if torch.cuda.is_available() else 0
        with reserve(cluster.pools, own_gpus, cluster.wait_seconds, say) as reservation:
            runtime = RayRuntime(reservation, environment, torch.get_num_threads(), timeout_seconds, say)
            with closing(runtime):
                yield runtime
