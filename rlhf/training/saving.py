"""Saves checkpoints. Where the learners write in the background, the steps go on meanwhile."""

import asyncio
from dataclasses import dataclass

from rlhf.checkpoint.checkpoints import Progress
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.training.roles import Roles
from rlhf.training.stage import Stage


@dataclass
class Checkpointer:
    """Saves one checkpoint at a time. It counts once its manifest is written, after every rank's files."""

    folder: RunFolder
    roles: Roles
    stage: Stage
    _writing: asyncio.Task[None] | None = None

    async def save(self, progress: Progress) -> None:
        """Returns once the state has been taken, which may be before it is on the disk."""
        await self.finish()
        if progress.step > 0 and not self.folder.has_checkpoint(progress.step):
            taken = asyncio.get_running_loop().create_future()
            self._writing = asyncio.create_task(self._write(progress, taken))
            await asyncio.wait([self._writing, taken], return_when=asyncio.FIRST_COMPLETED)
            self.check()

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._writing is not None and self._writing.done():
            self._writing.result()

    async def finish(self) -> None:
        """Waits for the save that is under way."""
        if self._writing is not None:
            await self._writing

    async def abandon(self) -> None:
        """Cancels the save of a failed run. The unfinished checkpoint has no manifest, so does not count."""
        if self._writing is not None:
            self._writing.cancel()
            await asyncio.gather(self._writing, return_exceptions=True)

    async def _write(self, progress: Progress, taken: asyncio.Future[None]) -> None:
        with self.folder.new_checkpoint(progress) as path:
            in_background = await self.roles.save_state(path)
            self.stage.save(path)
            if in_background:
                taken.set_result(None)
                await self.roles.finish_saving()
