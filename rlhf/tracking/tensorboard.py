"""Mirrors a run's metrics to TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhf.tracking.metrics import Metrics
from rlhf.tracking.text import printable


@contextmanager
def tensorboard_callback(run: Path, start: int) -> Iterator[Callable[[Metrics], None]]:
    """Writes to the run's `tensorboard/`, and hides the steps after `start`, which a resume does again."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run / "tensorboard"), purge_step=start + 1 if start else 0) as writer:

        def write(line: Metrics) -> None:
            for name in line.keys() - {"step"}:
                writer.add_scalar(printable(name), line[name], int(line["step"]))
            writer.flush()

        yield write
