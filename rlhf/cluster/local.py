"""The `--local` runtime: every role is an object in this process."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from rlhf.cluster.group import Handle, ResourceSpec
from rlhf.recipe.cluster import PoolSettings


class LocalGroup:
    """A worker group of one object in this process."""

    def __init__(self, role: Any, thread: ThreadPoolExecutor | None = None) -> None:
        self._role, self._thread, self.members = role, thread, [self]

    async def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        work = partial(method, self._role, *args, **kwargs)
        result = asyncio.get_running_loop().run_in_executor(self._thread, work) if self._thread else work()
        return await result if inspect.isawaitable(result) else result

    async def hold(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Handle[Any]:
        return Handle(await self.call(method, *args, **kwargs))

    async def receive(self, method: Callable[..., Any], handle: Handle[Any]) -> Any:
        return await self.call(method, handle.reference)

    async def attach(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> "LocalGroup":
        return LocalGroup(build(self._role, *args, **kwargs))

    async def restart(self) -> "LocalGroup":
        raise NotImplementedError("an object in this process is never lost")


class LocalRuntime:
    """Builds each role as an object in this process, for `--local`."""

    def __init__(self) -> None:
        self._cores, self._thread = torch.get_num_threads(), ThreadPoolExecutor(1)

    async def start(
        self, name: str, resources: ResourceSpec, role: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> LocalGroup:
        if resources.overlaps:
            torch.set_num_threads(max(1, self._cores // 2))
        # An update in the event loop would stall the episodes beside it, and run out their clocks.
        blocks = resources.overlaps and not resources.is_async
        return LocalGroup(role(*args, **kwargs), self._thread if blocks else None)

    async def watch(self) -> None:
        await asyncio.Future()

    def could_hold(self, pools: dict[str, PoolSettings]) -> bool:
        return not pools

    def renew(self, pools: dict[str, PoolSettings]) -> None:
        raise NotImplementedError("an object in this process is never lost")

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        torch.set_num_threads(self._cores)
