"""The interface between the controller and the workers that host its roles.

A role is a plain class. The controller names a method by the function itself, so calls are typed:

    update = await learner.call(Learner.update, minibatch, learning_rate)
"""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

Role = TypeVar("Role")
Role_co = TypeVar("Role_co", covariant=True)
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class Handle(Generic[Result]):
    """A result that stays where it was made. Passed to `receive`, it goes straight to that worker."""

    def __init__(self, reference: Any) -> None:
        self.reference = reference


class WorkerGroup(Protocol[Role_co]):
    @overload
    async def call(
        self,
        method: Callable[Concatenate[Role_co, Arguments], Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result: ...

    @overload
    async def call(
        self,
        method: Callable[Concatenate[Role_co, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result: ...

    def hold(
        self,
        method: Callable[Concatenate[Role_co, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Handle[Result]:
        """Like `call`, but the result does not come to the controller."""

    async def receive(self, method: Callable[[Role_co, Result], None], handle: Handle[Result]) -> None: ...

    async def attach(
        self,
        build: Callable[Concatenate[Role_co, Arguments], Role],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> "WorkerGroup[Role]":
        """Builds a second role in the same workers, from the first."""


class Runtime(Protocol):
    async def start(
        self, name: str, role: Callable[Arguments, Role], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> WorkerGroup[Role]:
        """Builds `role(*args)` in a worker group of its own."""


async def invoke(role: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = method(role, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result
