"""A group of Ray actors: calls to them, and the real cause when one fails."""

import asyncio
import errno
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ray.exceptions import ActorDiedError, RayError, RayTaskError

from rlhf.cluster.faults import WorkerLost
from rlhf.cluster.group import Handle
from rlhf.errors import InputError, RunError, Unsound

_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT}
_PING_SECONDS = 2
_VERDICT_PINGS = 30  # Ray takes about half a minute to declare a silent node dead


@dataclass(eq=False)
class Actor:
    """One Ray actor of a worker group."""

    name: str
    handle: Any
    start_again: Callable[[], Awaitable["RayGroup"]]
    peers: list["Actor"] = field(default_factory=list)  # those in its collectives, itself too
    fate: str | None = None  # why it is gone, once that is known


@dataclass(eq=False)
class RayGroup:
    """A worker group whose workers are Ray actors."""

    name: str
    actors: list[Actor]
    timeout_seconds: float
    check_nodes: Callable[[], None]  # raises NodeLost
    index: int = 0  # of the role, among those that its actors host

    @cached_property
    def members(self) -> list["RayGroup"]:
        if len(self.actors) == 1:
            return [self]
        return [replace(self, name=each.name, actors=[each]) for each in self.actors]

    async def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls = [each.handle.run.remote(self.index, method, *args, **kwargs) for each in self.actors]
        return (await self.wait(calls, method.__name__))[0]

    async def hold(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Handle[Any]:
        calls = [
            each.handle.hold.options(num_returns=2).remote(self.index, method, *args, **kwargs)
            for each in self.actors
        ]
        await self.wait([done for done, _ in calls], method.__name__)
        return Handle(calls[0][1])

    async def receive(self, method: Callable[..., Any], handle: Handle[Any]) -> Any:
        # Ray resolves a reference among the arguments in the worker that is called.
        return await self.call(method, handle.reference)

    async def attach(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> "RayGroup":
        calls = [each.handle.attach.remote(self.index, build, *args, **kwargs) for each in self.actors]
        return replace(self, index=(await self.wait(calls, "loading"))[0])

    async def restart(self) -> "RayGroup":
        (actor,) = self.actors
        return await actor.start_again()

    async def wait(self, references: list[Any], action: str) -> list[Any]:
        """One worker's failure ends the wait, since the others may be waiting for that one."""
        try:
            async with asyncio.timeout(self.timeout_seconds):
                return await asyncio.gather(*references)
        except RayTaskError as error:
            if _would_recur(error.cause):
                raise error.cause from None
            symptom = f"failed in {action}.\n" + re.sub(r"\x1b\[\d+m", "", str(error)).strip()
        except RayError as error:
            symptom = f"could not be reached in {action}.\n{error}"
        except TimeoutError:
            symptom = (
                f"did not finish {action} in {self.timeout_seconds:g} s. "
                "If it is only slow, raise train.timeout_seconds."
            )
        if gone := await self._find_gone(action):
            raise WorkerLost(gone.name, f"The {gone.name} {gone.fate}", self)
        raise WorkerLost(self.name, f"The {self.name} {symptom}", self)

    async def _find_gone(self, action: str) -> Actor | None:
        """A rank's death shows first as a broken connection in its peers, and a node's as silence."""
        peers = self.actors[0].peers or self.actors
        for _ in range(_VERDICT_PINGS):
            if gone := next((each for each in peers if each.fate), None):
                return gone
            errors = await asyncio.gather(*map(_ping, peers))
            self.check_nodes()
            if not any(errors):
                break
            for actor, error in zip(peers, errors, strict=True):
                if isinstance(error, ActorDiedError):
                    actor.fate = actor.fate or f"died in {action}. {_cause(error)}"
        return None


def _would_recur(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _LASTING
    return isinstance(error, InputError | RunError) and not isinstance(error, Unsound)


async def _ping(actor: Actor) -> RayError | None:
    """One that is busy does not answer, which is no sign of death."""
    try:
        await asyncio.wait_for(actor.handle.ping.remote(), _PING_SECONDS)
    except ActorDiedError as error:
        return error
    except RayError as error:
        await asyncio.sleep(_PING_SECONDS)
        return error
    except TimeoutError:
        pass
    return None


def _cause(error: ActorDiedError) -> str:
    lines = [line for line in str(error).splitlines()[1:] if not line.startswith("\t")]
    if "connection error code" in (text := " ".join(lines)):  # Ray goes on to guess for a paragraph
        return "Its process was killed or crashed; it may have run out of memory."
    return text
