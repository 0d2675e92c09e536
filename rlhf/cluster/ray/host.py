"""The Ray actor that hosts roles. It imports no model code, so its environment is in place before any."""

import inspect
import os
import pickle
import socket
from collections.abc import Callable
from datetime import timedelta
from importlib import metadata
from typing import Any

import psutil

from rlhf.collector import collector_paused

_MUST_MATCH = ("torch", "transformers", "peft")


def library_versions() -> dict[str, str]:
    """Without the build, since a head node may have torch for a CPU."""
    return {name: metadata.version(name).partition("+")[0] for name in _MUST_MATCH}


class Host:
    """The Ray actor that builds roles and runs their methods."""

    async def ping(self) -> None:
        """Answers as long as the actor is responsive."""

    async def prepare(self, environment: dict[str, str], threads: int) -> tuple[str, dict[str, str]]:
        """Sets the actor's environment, and returns this node's address and its library versions."""
        import ray

        self._address = ray.util.get_node_ip_address()
        os.environ.update(environment, OMP_NUM_THREADS=str(threads), RLHF_NODE_ADDRESS=self._address)
        # Gloo would go by the host's name, which often resolves to loopback.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == self._address for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        self._threads = threads
        return self._address, library_versions()

    async def listen(self) -> tuple[str, int]:
        """The system picks the port and we keep it, so runs on one node cannot collide."""
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        self._listener = socket.create_server((self._address, 0), family=family)
        return self._address, self._listener.getsockname()[1]

    async def join(self, meeting_point: tuple[str, int], rank: int, size: int, seconds: float) -> None:
        """Joins the group's `torch.distributed` process group."""
        with collector_paused():
            import torch
            from torch import distributed

        timeout, own = timedelta(seconds=seconds), self._listener.detach() if rank == 0 else None
        store = distributed.TCPStore(*meeting_point, size, rank == 0, timeout, master_listen_fd=own)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)

    async def build(self, pickled_role: bytes) -> None:
        """Builds the role that this actor hosts. Unpickling it imports its libraries."""
        with collector_paused():
            import torch

            role = pickle.loads(pickled_role)
        # Learner and generator load at the same time, and threads that outnumber the cores wait by spinning.
        torch.set_num_threads(max(1, self._threads // 2))
        self._roles = [role()]
        torch.set_num_threads(self._threads)

    async def attach(self, index: int, build: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
        self._roles.append(build(self._roles[index], *args, **kwargs))
        return len(self._roles) - 1

    async def run(self, index: int, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a method on one of the objects that this actor hosts."""
        result = method(self._roles[index], *args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    async def hold(
        self, index: int, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[None, Any]:
        """Two results, so that the controller can wait for the first and never fetch the second."""
        return None, await self.run(index, method, *args, **kwargs)
