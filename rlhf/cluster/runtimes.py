"""Opens the runtime that the command asks for. Ray is imported only if that is Ray."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch

from rlhf.cluster.group import ResourceSpec, Runtime
from rlhf.cluster.local import LocalRuntime
from rlhf.cluster.ray.connection import connect
from rlhf.recipe.cluster import ClusterSettings


@contextmanager
def open_runtime(
    cluster: ClusterSettings | None,
    resources: list[ResourceSpec],
    timeout_seconds: float,
    say: Callable[[str], None],
    hang_seconds: float = math.inf,
) -> Iterator[Runtime]:
    """Without a `cluster`, everything stays in this process."""
    if cluster is None:
        with closing(LocalRuntime()) as local:
            yield local
        return
    with connect() as environment:
        from rlhf.cluster.ray.reservation import reserve
        from rlhf.cluster.ray.runtime import RayRuntime

        own_gpus = max(each.workers * each.devices for each in resources) if torch.cuda.is_available() else 0
        reserving = partial(reserve, cluster.pools, own_gpus, cluster.wait_seconds, say)
        threads = torch.get_num_threads()
        with closing(
            RayRuntime(reserving, environment, threads, timeout_seconds, hang_seconds, say)
        ) as runtime:
            yield runtime
