"""The plain torch back end."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rlhf.learning.offload import moments_of
from rlhf.learning.optimizer import Optimizer
from rlhf.models.backend import Outputs, RoleOptimizer, Trained
from rlhf.models.shards import Shard


class OneDevice:
    """The learner's back end for a single device, in plain torch."""

    is_rank_zero = True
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
