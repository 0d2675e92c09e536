"""The faults that a run can outlive, and how many of them it puts up with."""

from collections import Counter
from collections.abc import Callable

from rlhf.errors import RunError
from rlhf.recipe.monitoring import RecoverySettings


class WorkerLost(RunError):
    """A worker died, hung or raised what nobody expected. Its state cannot be trusted."""

    def __init__(self, name: str, message: str, worker: object = None) -> None:
        super().__init__(message)
        self.name, self.worker = name, worker


class NodeLost(WorkerLost):
    """A node has gone. That counts as a preemption, since one that was not announced looks the same."""

    def __init__(self, message: str) -> None:
        super().__init__("node", message)


class NoRoom(RunError):
    """The cluster did not grant the run's pools in time."""


class RestartBudget:
    """Restarts allowed per worker, reset at each checkpoint."""

    def __init__(
        self, settings: RecoverySettings, newest_checkpoint: Callable[[], object], warn: Callable[[str], None]
    ) -> None:
        self._settings, self._newest_checkpoint, self._warn = settings, newest_checkpoint, warn
        self._since: object = None
        self._counts = Counter[str]()

    def spend(self, loss: WorkerLost, remedy: str) -> None:
        """Counts a lost worker, and ends the run if it has had too many restarts."""
        if (newest := self._newest_checkpoint()) != self._since:
            self._since, self._counts = newest, Counter()
        self._counts[loss.name] += 1
        key = "max_preemptions" if isinstance(loss, NodeLost) else "max_restarts"
        count, most = self._counts[loss.name], getattr(self._settings, key)
        if count > most:
            raise RunError(
                f"{loss}\nGave up, since recovery.{key} allows {most} between checkpoints. "
                "Once the cause is fixed, the same command goes on from the last one."
            ) from None
        self._warn(f"{loss}\n{remedy} ({count} of recovery.{key}={most}).")
