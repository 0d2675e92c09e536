"""Keeps freed memory in the process on a CPU, as torch does on a GPU.

glibc hands a pass's activations back to the system, which has to clear them again for the next pass.
"""

import ctypes
import math
import platform
from functools import cache

from torch import Tensor

# mallopt's parameters, by the names that glibc gives them in the environment.
SETTINGS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
    "MALLOC_TOP_PAD_": (-2, 2**26),  # or a thread's empty heaps are returned all the same
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**25),  # the most that it takes; larger blocks are returned at once
}


@cache
def keep_freed_memory() -> None:
    """Tells glibc to keep freed blocks for reuse. Elsewhere it does nothing."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in SETTINGS.values():
            ctypes.CDLL(None).mallopt(parameter, value)


def return_freed_memory() -> None:
    """For memory that the next pass would not reuse, such as that of weights which other threads loaded."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def outside_heap(like: Tensor, *shape: int) -> Tensor:
    """An empty tensor that is returned to the system when freed, for one that is large and mostly unused.

    In the heap it would scatter the next pass's activations over pages that had cost nothing.
    """
    count = math.prod(shape)
    least = SETTINGS["MALLOC_MMAP_THRESHOLD_"][1] // like.element_size() if like.is_cpu else 0
    return like.new_empty(max(count, least))[:count].view(shape)
