"""`--profile`: a trace of one step, from the first worker of every group."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from rlhf import storage
from rlhf.cluster.group import WorkerGroup
from rlhf.planning.device_placement import GENERATOR
from rlhf.tracking.console import Display
from rlhf.tracking.timing import Stopwatch
from rlhf.tracking.traces import start_trace, stop_trace
from rlhf.training.roles import Roles


@asynccontextmanager
async def profiled(roles: Roles, run: Path, clock: Stopwatch, display: Display) -> AsyncIterator[None]:
    """Writes a file for each process, which is named after the roles that it hosts."""
    workers: dict[str, WorkerGroup[Any]] = {
        name: each.workers.members[0] for name, each in roles.by_name.items()
    }
    workers |= {name: each.workers.members[0] for name, each in roles.classifiers.items()}
    if roles.generators:
        workers[GENERATOR] = roles.generators[0].worker
    by_process: dict[str, tuple[WorkerGroup[Any], list[str]]] = {}
    with clock.paused():
        for name, worker in workers.items():
            by_process.setdefault(await worker.call(start_trace), (worker, []))[1].append(name)
    try:
        yield
    finally:
        with clock.paused():
            traces = {
                "+".join(names).replace(" ", "-"): await worker.call(stop_trace)
                for worker, names in by_process.values()
            }
    storage.make_folder(folder := run / "profile")
    for name, trace in traces.items():
        storage.write_whole(folder / f"{name}.json.gz", trace)
    display.say(
        f"profile    {len(traces)} traces are in {folder}. Open them in Perfetto or chrome://tracing."
    )
