"""How many tokens go into one pass, where the recipe leaves `train.microbatch_tokens` open."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlhf.device import free_gpu_bytes

CPU_TOKENS = 1024
# Powers of two, so that a little more or less free memory after a resume gives the same passes.
_GPU_TOKENS = [2**power for power in range(8, 16)]
# Of the free memory. The rest covers fragmentation and the estimate's error, since ZeRO cannot try again.
_SHARE, _SHARE_BESIDE_GENERATOR = 0.7, 0.35


@dataclass(frozen=True)
class GpuSharing:
    """Who else uses a worker's GPU."""

    generator_overlaps: bool = False  # it generates during the worker's passes, and its memory may grow
    other_learners: bool = False  # in other processes, which cannot use what this one's allocator has cached


def tokens_that_fit(pass_bytes: Callable[[int], float], free_bytes: float, sharing: GpuSharing) -> int:
    """The largest budget whose pass leaves a margin. `pass_bytes` estimates a pass of so many tokens."""
    room = free_bytes * (_SHARE_BESIDE_GENERATOR if sharing.generator_overlaps else _SHARE)
    return max((tokens for tokens in _GPU_TOKENS if pass_bytes(tokens) <= room), default=_GPU_TOKENS[0])


def automatic_tokens(
    pass_bytes: Callable[[int], float], device: torch.device, sharing: GpuSharing, announce_as: str | None
) -> int:
    """The budget for `device` as it is now. Call it once a colocated generator has gone to sleep."""
    if device.type == "cpu":
        return CPU_TOKENS
    free = free_gpu_bytes(device)
    tokens = tokens_that_fit(pass_bytes, free, sharing)
    if announce_as:
        reason = f"for {free / 2**30:.1f} GiB of free GPU memory"
        print(f"{announce_as:<10} runs with train.microbatch_tokens={tokens}, {reason}", file=sys.stderr)
    return tokens
