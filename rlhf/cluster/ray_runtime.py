"""The default runtime: every role is a Ray actor on the controller's machine."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlhf.cluster.group import Handle, invoke
from rlhf.errors import InputError, RunError

_PLACEMENT_SECONDS = 60


class Host:
    """The actor. This module imports no model code, so the environment is in place before any is loaded."""

    async def prepare(self, environment: dict[str, str], threads: int) -> None:
        os.environ.update(environment, OMP_NUM_THREADS=str(threads))
        import torch

        torch.set_num_threads(threads)

    async def build(self, role: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._roles = [role(*args, **kwargs)]

    async def attach(self, index: int, build: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
        self._roles.append(build(self._roles[index], *args, **kwargs))
        return len(self._roles) - 1

    async def run(self, index: int, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await invoke(self._roles[index], method, *args, **kwargs)


class RayGroup:
    def __init__(self, name: str, actor: Any, timeout_seconds: float, index: int = 0) -> None:
        self._name, self._actor, self._timeout_seconds, self._index = name, actor, timeout_seconds, index

    async def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await self.wait(self._actor.run.remote(self._index, method, *args, **kwargs), method.__name__)

    def hold(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Handle[Any]:
        return Handle(self._actor.run.remote(self._index, method, *args, **kwargs))

    async def receive(self, method: Callable[..., None], handle: Handle[Any]) -> None:
        # Ray resolves a reference among the arguments in the worker that is called.
        await self.call(method, handle.reference)

    async def attach(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> "RayGroup":
        index = await self.wait(self._actor.attach.remote(self._index, build, *args, **kwargs), "loading")
        return RayGroup(self._name, self._actor, self._timeout_seconds, index)

    async def wait(self, reference: Any, action: str) -> Any:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await reference
        except RayTaskError as error:
            if isinstance(error.cause, InputError | RunError | OSError):
                raise error.cause from None
            raise RunError(f"The {self._name} failed in {action}.\n{error}") from None
        except RayError as error:
            raise RunError(
                f"The {self._name} died in {action}; it may have run out of memory.\n{error}"
            ) from None
        except TimeoutError:
            raise RunError(
                f"The {self._name} did not finish {action} in {self._timeout_seconds:g} s. "
                "If it is only slow, raise train.timeout_seconds."
            ) from None


class RayRuntime:
    def __init__(
        self, environment: dict[str, str], threads: int, gpu_share: float, timeout_seconds: float
    ) -> None:
        self._environment, self._gpu_share, self._timeout_seconds = environment, gpu_share, timeout_seconds
        self._node_id = ray.get_runtime_context().get_node_id()
        self._resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == self._node_id)
        # Ray's count knows a container's quota, which torch's does not.
        self._threads = min(threads, int(self._resources.get("CPU", threads)) or 1)
        self._actors: list[Any] = []

    async def start(self, name: str, role: Callable[..., Any], *args: Any, **kwargs: Any) -> RayGroup:
        gpus = self._gpu_share if self._resources.get("GPU") else 0
        # The roles take turns, so none reserves cores and each uses them all.
        actor: Any = (
            ray.remote(Host)
            .options(
                num_cpus=0,
                num_gpus=gpus,
                scheduling_strategy=NodeAffinitySchedulingStrategy(self._node_id, soft=False),
            )
            .remote()
        )
        self._actors.append(actor)
        group = RayGroup(name, actor, self._timeout_seconds)
        try:
            await asyncio.wait_for(group.wait(actor.__ray_ready__.remote(), "starting"), _PLACEMENT_SECONDS)
        except TimeoutError:
            free = ray.available_resources().get("GPU", 0)
            raise RunError(
                f"Ray did not start the {name} in {_PLACEMENT_SECONDS} s. It needs {gpus:g} GPUs here, "
                f"and the cluster has {free:g} free. Try again when the node is less busy."
            ) from None
        await group.wait(actor.prepare.remote(self._environment, self._threads), "starting")
        await group.wait(actor.build.remote(role, *args, **kwargs), "loading")
        return group

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
