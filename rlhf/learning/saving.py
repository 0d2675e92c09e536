"""Writes a learner's state, in the background where the host has room for a copy."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from rlhf.learning.state_files import state_file, write_state
from rlhf.models.backend import RoleOptimizer

_SPARE = 2  # the host must have this many times the copies' size free
_RANKS_OF_A_NODE = 8


class StateSaver:
    """Saves a learner's roles. A ZeRO rank writes files of its own, and needs no other rank for that."""

    def __init__(self, optimizers: dict[str, RoleOptimizer], rank: int | None) -> None:
        self._optimizers, self._rank = optimizers, rank
        self._thread, self._writing = ThreadPoolExecutor(1, "checkpoint"), list[Future[None]]()

    def start(self, folder: Path) -> bool:
        """Returns once training may go on, and says whether files are still being written."""
        in_background = self._rank is not None and self._has_room()
        for role, optimizer in self._optimizers.items():
            file = state_file(folder, role, self._rank)
            if in_background:
                copies = [
                    (key, start, each.to("cpu", copy=True)) for key, start, each in optimizer.fragments()
                ]
                self._writing.append(self._thread.submit(write_state, file, role, copies.__iter__))
            else:
                write_state(file, role, optimizer.fragments)
        return bool(self._writing)

    async def finish(self) -> None:
        """Waits until every file is on the disk, or has failed. Only then does it raise."""
        writing, self._writing = self._writing, []
        await asyncio.gather(*map(asyncio.wrap_future, writing), return_exceptions=True)
        for each in writing:
            each.result()

    def _has_room(self) -> bool:
        """The node's other ranks make their copies at the same time."""
        own = sum(
            each.nbytes for optimizer in self._optimizers.values() for *_, each in optimizer.fragments()
        )
        ranks = min(torch.distributed.get_world_size(), _RANKS_OF_A_NODE)
        return _SPARE * ranks * own < psutil.virtual_memory().available
