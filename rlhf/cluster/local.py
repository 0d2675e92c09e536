"""The `--local` runtime: every role is an object in this process."""

from collections.abc import Callable
from typing import Any

from rlhf.cluster.group import Handle, Seats, invoke


class LocalGroup:
    def __init__(self, role: Any) -> None:
        self._role, self.members = role, [self]

    async def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await invoke(self._role, method, *args, **kwargs)

    async def hold(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Handle[Any]:
        return Handle(method(self._role, *args, **kwargs))

    async def receive(self, method: Callable[..., Any], handle: Handle[Any]) -> None:
        await self.call(method, handle.reference)

    async def attach(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> "LocalGroup":
        return LocalGroup(build(self._role, *args, **kwargs))


class LocalRuntime:
    async def start(
        self, name: str, seats: Seats, role: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> LocalGroup:
        return LocalGroup(role(*args, **kwargs))
