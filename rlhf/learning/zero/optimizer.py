"""Keeps the roles apart inside one ZeRO optimiser.

ZeRO gives the other roles' weights a gradient of zero, on which their momentum would still move them.
So each role has parameter groups of its own, and a step passes over all but one role's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed import utils
from torch import Tensor, distributed, nn

from rlhf.learning.optimizer import adam_groups, new_adam_state
from rlhf.models.backend import MOMENTS, Trained
from rlhf.models.shards import is_sharded


class AdamByRole(torch.optim.AdamW):
    """One AdamW for DeepSpeed, which steps only the parameter groups of one role at a time."""

    def __init__(self, trained: dict[str, Trained]) -> None:
        groups = [
            group | {"role": role}
            for role, each in trained.items()
            for group in adam_groups(list(each.weights.values()), each.settings)
        ]
        super().__init__(groups, fused=True)
        self._all_groups = list(self.param_groups)
        self.role: str | None = None  # the one that the next step trains
        self.states_of = defaultdict[str, list[dict[str, Tensor]]](list)

    def step(self, closure: Any = None) -> Any:
        """ZeRO calls this once for each flat shard, with only that one in `param_groups`."""
        groups = self.param_groups
        for group in self._all_groups:  # stages 1 and 2 look for every group's state after the first call
            for shard in group["params"]:
                if not self.state[shard]:
                    self.state[shard].update(new_adam_state(shard))
                    self.states_of[group["role"]].append(self.state[shard])
        self.param_groups = [group for group in groups if group["role"] == self.role]
        try:
            super().step()
        finally:
            self.param_groups = groups


@dataclass(frozen=True)
class ZeroOptimizer:
    """One role's view of the shared DeepSpeed optimiser."""

    engine: Any
    adam: AdamByRole
    role: str
    trained: Trained
    publish: Callable[[], None]  # copies the fp32 weights into the model

    def gradients(self) -> dict[str, Tensor]:
        return {name: utils.safe_get_full_grad(weight) for name, weight in self.trained.weights.items()}

    def step(self, learning_rate: float) -> float:
        for group in self.adam.param_groups:
            group["lr"] = learning_rate
        self.adam.role = self.role
        self.engine.optimizer.clip_grad = self.trained.settings.max_grad_norm or 0.0
        self.engine.step()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.inf

    def state(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.trained.weights.items():
            yield name, utils.safe_get_full_fp32_param(weight)
            for moment in MOMENTS:
                yield f"{name}/{moment}", utils.safe_get_full_optimizer_state(weight, moment)
            yield f"{name}/step", self.adam.states_of[self.role][0]["step"]

    @torch.no_grad()
    def restore(self, read: Callable[[str], Tensor]) -> None:
        for name, weight in self.trained.weights.items():
            _set_weight(weight, read(name))
            if is_sharded(weight):
                for moment in MOMENTS:
                    utils.safe_set_local_optimizer_state(weight, _own_part(read(f"{name}/{moment}")), moment)
            else:
                for moment in MOMENTS:
                    utils.safe_set_full_optimizer_state(weight, read(f"{name}/{moment}"), moment)
        steps = read(f"{next(iter(self.trained.weights))}/step")
        for state in self.adam.states_of[self.role]:
            state["step"].copy_(steps)
        self.publish()

    @torch.no_grad()
    def rewrite(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        weight = self.trained.weights[name]
        _set_weight(weight, change(utils.safe_get_full_fp32_param(weight)))
        self.publish()


def _set_weight(weight: nn.Parameter, whole: Tensor) -> None:
    if is_sharded(weight):  # `safe_set_full_*` fails at stage 3 where the ranks do not divide a weight evenly
        utils.safe_set_local_fp32_param(weight, _own_part(whole))
    else:
        utils.safe_set_full_fp32_param(weight, whole)


def _own_part(whole: Tensor) -> Tensor:
    ranks = distributed.get_world_size()
    padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks))
    return padded.view(ranks, -1)[distributed.get_rank()]
