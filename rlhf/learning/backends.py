"""The learner's back ends: plain torch on one device, or DeepSpeed ZeRO where the recipe asks for it."""

import os
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from rlhf.errors import InputError
from rlhf.learning.optimizer import Optimizer, moments_of
from rlhf.models.backend import Backend, Outputs, RoleOptimizer, Trained
from rlhf.models.shards import Shard
from rlhf.recipe.cluster import LearnerSettings


class OneDevice:
    """The learner's back end for a single device, in plain torch."""

    is_rank_zero = True
    rank: int | None = None
    shard: Shard | None = None

    def start(self, model: nn.Module, trained: dict[str, Trained]) -> dict[str, RoleOptimizer]:
        self._optimizers = {role: Optimizer(each.weights, each.settings) for role, each in trained.items()}
        return dict(self._optimizers)

    def agree_on_passes(self, wanted: int) -> int:
        return wanted

    def forward(self, compute: Callable[[], Outputs]) -> Outputs:
        return compute()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if torch.is_grad_enabled():
            loss.backward()

    def recover(self) -> bool:
        for optimizer in self._optimizers.values():
            optimizer.adam.zero_grad(set_to_none=False)
        return True

    def moments(self) -> list[Tensor]:
        return [moment for each in self._optimizers.values() for moment in moments_of(each.adam)]


def make_backend(zero: LearnerSettings | None) -> Backend:
    """The ZeRO back end if there are settings for it, and otherwise plain torch."""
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
