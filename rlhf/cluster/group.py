"""The interface between the controller and the workers that host its roles.

A role is a plain class. The controller names a method by the function itself, so calls are typed:

    summary = await learners.call(Learner.summary)                # all workers, the same arguments
    await learners.members[1].call(Learner.update, ...)           # one worker, with its own share
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from rlhf.recipe.cluster import PoolSettings

Role = TypeVar("Role")
Role_co = TypeVar("Role_co", covariant=True)
Result = TypeVar("Result")
Held = TypeVar("Held")
Arguments = ParamSpec("Arguments")

THIS_MACHINE = "this machine"  # the pool of a recipe that names none


@dataclass(frozen=True)
class ResourceSpec:
    """Where a group's workers go."""

    pool: str = THIS_MACHINE
    workers: int = 1
    devices: int = 1  # of each worker, all on one node
    collective: bool = False  # they talk to each other through torch.distributed
    overlaps: bool = False  # generation and learning use the pool at the same time
    is_async: bool = False  # the role never blocks its event loop for long, so silence means a hang
    sequence_parallel: int = 1  # the neighbouring workers that share each pass


class Handle(Generic[Result]):
    """A result that stays where it was made. Passed to `receive`, it goes straight to those workers."""

    def __init__(self, reference: Any) -> None:
        self.reference = reference


class WorkerGroup(Protocol[Role_co]):
    """The workers that host one role, as the controller calls them."""

    @property
    def members(self) -> Sequence["WorkerGroup[Role_co]"]:
        """Each worker as a group of one, by rank."""

    @overload
    async def call(
        self,
        method: Callable[Concatenate[Role_co, Arguments], Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Calls a method on every worker, and returns the first worker's result."""

    @overload
    async def call(
        self,
        method: Callable[Concatenate[Role_co, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Waits for every worker, and returns the first one's result."""

    async def hold(
        self,
        method: Callable[Concatenate[Role_co, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Handle[Result]:
        """Like `call`, but the result does not come to the controller."""

    async def receive(
        self, method: Callable[[Role_co, Held], Awaitable[Result]], handle: Handle[Held]
    ) -> Result:
        """Calls a method with a value that another group holds, which bypasses the controller."""

    async def attach(
        self,
        build: Callable[Concatenate[Role_co, Arguments], Role],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> "WorkerGroup[Role]":
        """Builds a second role in the same workers, from the first."""

    async def restart(self) -> "WorkerGroup[Role_co]":
        """Ends a group of one, and builds its role anew on the same devices."""


class Runtime(Protocol):
    """Starts worker groups and watches them, on Ray or in this process."""

    async def start(
        self,
        name: str,
        resources: ResourceSpec,
        role: Callable[Arguments, Role],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> WorkerGroup[Role]:
        """Builds `role(*args)` in each worker of a new group."""

    async def watch(self) -> None:
        """Runs beside the calls, and never returns. It ends workers that hang, and raises NodeLost."""

    def could_hold(self, pools: dict[str, PoolSettings]) -> bool:
        """Whether the nodes that are alive are enough for these pools."""

    def renew(self, pools: dict[str, PoolSettings]) -> None:
        """Ends every worker, and waits for room for these pools. Raises NoRoom if none comes."""
