"""Keeps freed memory in the process on a CPU, as torch does on a GPU.

glibc hands a pass's activations back to the system, which has to clear them again for the next pass.
"""

import ctypes
import platform
from functools import cache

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
