"""Keeps Python's garbage collector from searching objects that stay for good, such as modules and rows."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 300_000  # fewer than an import of torch and transformers leaves


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the collector around work that makes many objects and no garbage.

    If it made very many, all objects that exist by then are frozen, and never searched again.
    """
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.freeze()  # or each later collection would hold up training
        if was_running:
            gc.enable()
