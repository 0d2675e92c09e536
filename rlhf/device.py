"""Copies to a GPU that do not make the host wait, and the GPU's free memory."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor of `values` on `device`.

    A copy from ordinary memory waits for all the work that the GPU has queued. One from pinned memory
    only joins the queue.
    """
    tensor = torch.tensor(np.asarray(values), dtype=dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def free_gpu_bytes(device: torch.device) -> int:
    """What this process could still allocate, including the blocks that its allocator has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
