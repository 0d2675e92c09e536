"""Torch's profiler in a worker's process. There is one, however many roles the process hosts."""

import gzip
import tempfile
from pathlib import Path
from uuid import uuid4

import torch
from torch._C._profiler import _ExperimentalConfig

_running: dict[str, torch.profiler.profile] = {}


def start_trace(_: object) -> str:
    """Begins to record all threads' operators and a GPU's kernels. Returns an id for this process."""
    if not _running:
        profiler = torch.profiler.profile(experimental_config=_ExperimentalConfig(profile_all_threads=True))
        _running[uuid4().hex] = profiler
        profiler.start()
    return next(iter(_running))


def stop_trace(_: object) -> bytes:
    """Returns the trace as compressed JSON."""
    (profiler := _running.popitem()[1]).stop()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
        return gzip.compress(file.read_bytes(), compresslevel=1)
