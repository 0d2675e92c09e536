"""Opens the runtime that the command asks for. Ray is imported only if that is Ray."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from rlhf.cluster.group import Runtime
from rlhf.cluster.local import LocalRuntime
from rlhf.cluster.ray_connection import connect


@contextmanager
def open_runtime(local: bool, workers: int, timeout_seconds: float) -> Iterator[Runtime]:
    if local:
        yield LocalRuntime()
        return
    with connect() as environment:
        from rlhf.cluster.ray_runtime import RayRuntime

        gpu_share = (100 // workers) / 100 if torch.cuda.is_available() else 0  # together they take one
        with closing(RayRuntime(environment, torch.get_num_threads(), gpu_share, timeout_seconds)) as runtime:
            yield runtime
