"""Picks a worker's back end."""

import os
from importlib.util import find_spec

import torch

from rlhf.errors import InputError
from rlhf.learning.one_device import OneDevice
from rlhf.models.backend import Backend
from rlhf.recipe.cluster import LearnerSettings


def make_backend(zero: LearnerSettings | None) -> Backend:
    if zero is None:
        return OneDevice()
    if find_spec("deepspeed") is None:
        raise InputError(
            "Several learners, or a zero_stage, need DeepSpeed on every node: pip install 'rlhf[deepspeed]'"
        )
    if not torch.cuda.is_available():
        os.environ["DS_ACCELERATOR"] = "cpu"  # it takes a node's GPUs for granted, even in a pool of CPUs
    from rlhf.learning.zero.backend import Zero

    return Zero(zero)
