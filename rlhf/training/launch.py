"""Takes a run from its recipe to its end. When a learner or a node is lost, it starts from a checkpoint."""

import asyncio
import errno
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from rlhf.checkpoint.checkpoints import read_checkpoint
from rlhf.checkpoint.resuming import Start, find_start
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.cluster.faults import NoRoom, RestartBudget, WorkerLost
from rlhf.cluster.group import ResourceSpec, Runtime
from rlhf.cluster.local import LocalRuntime
from rlhf.cluster.ray.connection import connect
from rlhf.concurrency import run_to_end
from rlhf.errors import InputError, Interrupted, RunError
from rlhf.planning.memory_report import describe_memory
from rlhf.planning.plan import Plan, make_plan
from rlhf.planning.shrinking import smaller_plans
from rlhf.recipe.cluster import ClusterSettings
from rlhf.recipe.schema import Recipe
from rlhf.tracking.console import Display
from rlhf.tracking.tracker import Callback
from rlhf.tracking.wandb_sink import sweep_trial
from rlhf.training.assembly import Assembly
from rlhf.training.stopping import StopRequested, StopSignal

Result = TypeVar("Result")


def train(recipe: Recipe, local: bool, callbacks: Sequence[Callback] = ()) -> Path:
    """Trains to the recipe's last step, resuming if there is a checkpoint, and returns `final/`."""
    if (trial := sweep_trial()) and not recipe.output_dir.endswith(trial):  # all trials have the same recipe
        recipe = recipe.with_output(f"{recipe.output_dir}/{trial}")
    plan, display = make_plan(recipe, local), Display()
    folder = RunFolder(recipe.for_rows(len(plan.data)), plan.data_fingerprint())
    stop = StopSignal()
    with folder.lock.held(), _explaining_a_full_disk(folder):
        start = find_start(plan, folder)
        display.say("\n".join([*plan.describe(), _describe_start(folder, start)]))
        if not folder.is_finished:
            # Ray installs a SIGTERM handler of its own when it starts, so ours comes after.
            with runtime_for(plan, local, display) as runtime, stop.listening():
                try:
                    run_to_end(_run(plan, runtime, folder, start, display, stop, local, callbacks))
                except StopRequested as request:
                    raise Interrupted("Stopped. The same command goes on from here.", *request.args) from None
    display.say(f"The trained model is in {folder.final}")
    return folder.final


def with_workers(
    plan: Plan, local: bool, display: Display, work: Callable[[Assembly], Awaitable[Result]]
) -> Result:
    """Runs short work on the plan's workers. It saves nothing, so it has no checkpoint to restart from."""

    async def run(runtime: Runtime) -> Result:
        restart_budget = RestartBudget(plan.recipe.recovery, lambda: None, display.warn)
        async with AsyncExitStack() as stack:
            return await work(Assembly(plan, runtime, restart_budget, display, local, stack))

    with runtime_for(plan, local, display) as runtime, StopSignal().listening():
        return run_to_end(_watched(run(runtime), runtime))


def runtime_for(plan: Plan, local: bool, display: Display) -> AbstractContextManager[Runtime]:
    """Opens the runtime that the plan's workers run in."""
    cluster = None if local else plan.placement.cluster
    resources = [*plan.placement.resources.values()]
    timeout, hang = plan.recipe.train.timeout_seconds, plan.recipe.recovery.hang_seconds
    return open_runtime(cluster, resources, timeout, display.say, hang)


def check(recipe: Recipe) -> None:
    """All that `train` does before it loads weights, writing nothing."""
    plan = make_plan(recipe)
    folder = RunFolder(recipe.for_rows(len(plan.data)), plan.data_fingerprint())
    try:
        start = _describe_start(folder, find_start(plan, folder))
    except InputError as refusal:  # the recipe itself is sound
        start = f"start      refused: {refusal}"
    Display().say("\n".join([*plan.describe(), start, "", *describe_memory(plan)]))


def _describe_start(folder: RunFolder, start: Start | None) -> str:
    done = start.progress.step if start else 0
    lost = sum(line["step"] > done for line in folder.log.read_metrics())
    again = f"; {lost} steps that were logged but not saved are done again" if lost else ""
    if start is None:
        return f"start      from the first step{again}"
    lines = [f"start      {'forking' if start.fork else 'resuming'} from {start.checkpoint.path}{again}"]
    if folder.is_finished:
        lines = ["start      this run has already finished; raise train.steps to go on"]
    lines += [f"changed    {each}" for each in (start.fork.describe() if start.fork else ())]
    if start.edited:
        lines.append(
            f"warning: your code has changed since step {done}: {', '.join(start.edited)}. "
            "What was learnt with the earlier code stays. To start afresh, choose another output_dir."
        )
    return "\n".join(lines)


async def _run(
    plan: Plan,
    runtime: Runtime,
    folder: RunFolder,
    start: Start | None,
    display: Display,
    stop: StopSignal,
    local: bool,
    callbacks: Sequence[Callback],
) -> None:
    restart_budget = RestartBudget(plan.recipe.recovery, folder.newest_checkpoint, display.warn)

    async def attempt() -> None:
        async with AsyncExitStack() as stack:
            assembly = Assembly(plan, runtime, restart_budget, display, local, stack)
            loop = await assembly.loop(folder, start, stop, callbacks)
            with stop.deferred():
                await loop.run()

    again = False
    while True:
        try:
            plan = _renewed(plan, runtime, display) if again else plan
            return await _watched(attempt(), runtime)
        except WorkerLost as loss:
            if stop.number is not None:
                raise Interrupted(f"{loss}\nStopped without saving.", stop.number) from None
            start = Start(read_checkpoint(newest)) if (newest := folder.newest_checkpoint()) else start
            point = start.checkpoint.path.name if start else "the first step"
            restart_budget.spend(loss, f"Starting again from {point}")
            again = True


def _renewed(plan: Plan, runtime: Runtime, display: Display) -> Plan:
    """Reserves the run's pools again, or if a node stays away, the largest that the recipe allows."""
    try:
        runtime.renew(plan.placement.cluster.pools)
    except NoRoom:
        fitting = (each for each in smaller_plans(plan) if runtime.could_hold(each.placement.cluster.pools))
        if runtime.could_hold(plan.placement.cluster.pools) or (smaller := next(fitting, None)) is None:
            raise
        display.warn(f"A lost node has not come back. Going on with fewer: {smaller.placement}.")
        return _renewed(smaller, runtime, display)
    return plan


async def _watched(work: Coroutine[Any, Any, Result], runtime: Runtime) -> Result:
    """Runs the work, and abandons it as soon as the runtime reports a failure."""
    working, watching = asyncio.create_task(work), asyncio.create_task(runtime.watch())
    try:
        ended, _ = await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)
    if working not in ended:
        watching.result()
    return working.result()


@contextmanager
def _explaining_a_full_disk(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        start = newest.name if (newest := folder.newest_checkpoint()) else "the first step"
        raise RunError(
            f"A disk is full ({error.strerror}) while writing {error.filename or folder.path}. "
            f"Free some space, or set train.keep_checkpoints. The same command goes on from {start}."
        ) from None


@contextmanager
def open_runtime(
    cluster: ClusterSettings | None,
    resources: list[ResourceSpec],
    timeout_seconds: float,
    say: Callable[[str], None],
    hang_seconds: float = math.inf,
) -> Iterator[Runtime]:
    """Opens Ray's runtime, or without a `cluster` the one in this process, which never imports Ray."""
    if cluster is None:
        with closing(LocalRuntime()) as local:
            yield local
        return
    with connect() as environment:
        from rlhf.cluster.ray.reservation import reserve
        from rlhf.cluster.ray.runtime import RayRuntime

        own_gpus = max(each.workers * each.devices for each in resources) if torch.cuda.is_available() else 0
        reserving = partial(reserve, own_gpus, cluster.wait_seconds, say)
        threads = torch.get_num_threads()
        runtime = RayRuntime(
            reserving, cluster.pools, environment, threads, timeout_seconds, hang_seconds, say
        )
        with closing(runtime):
            yield runtime
