"""Event loops, and tasks that run together and fail together."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """As `asyncio.TaskGroup`, but it raises its first failure, which is the cause that callers expect."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def all_of(work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """As `asyncio.gather`, but the first failure cancels the rest."""
    async with task_group() as group:
        tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


@contextmanager
def loop_hidden() -> Iterator[None]:
    """Pauses this thread's running event loop, if it has one, so that the body may run its own."""
    loop = asyncio._get_running_loop()
    task = loop and asyncio.current_task(loop)
    with ExitStack() as stack:
        if loop and task:
            asyncio._leave_task(loop, task)
            stack.callback(asyncio._enter_task, loop, task)
        asyncio._set_running_loop(None)
        stack.callback(asyncio._set_running_loop, loop)
        yield


def run_to_end(work: Coroutine[Any, Any, Result]) -> Result:
    """As `asyncio.run`, but also inside a running loop, such as a notebook's.

    It stays on the caller's thread, since only the main one gets Ctrl-C and the alarms that end a reward.
    """
    with loop_hidden(), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work)
