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
from rlhf.models.backend import MOMENTS, Fragment, ReadState, Trained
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

    def fragments(self) -> Iterator[Fragment]:
        for name, weight in self.trained.weights.items():
            if own := _own_range(weight):
                for key, moment in _keys(name):
                    yield key, own.start, _own_values(weight, moment)[: len(own)].detach()
                if own.start == 0:
                    yield f"{name}/step", 0, self.adam.states_of[self.role][0]["step"].view(1)

    @torch.no_grad()
    def restore(self, read: ReadState) -> None:
        for name, weight in self.trained.weights.items():
            for key, moment in _keys(name) if (own := _own_range(weight)) else ():
                _set_own_values(weight, moment, read(key, own.start, own.stop))
        (steps,) = read(f"{next(iter(self.trained.weights))}/step", 0, 1)
        for state in self.adam.states_of[self.role]:
            state["step"].copy_(steps)
        self.publish()

    @torch.no_grad()
    def rewrite(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        weight = self.trained.weights[name]
        whole = change(utils.safe_get_full_fp32_param(weight))
        if own := _own_range(weight):
            _set_own_values(weight, None, whole.flatten()[own.start : own.stop])
        self.publish()


def _keys(name: str) -> list[tuple[str, str | None]]:
    return [(name, None), *((f"{name}/{moment}", moment) for moment in MOMENTS)]


def _own_range(weight: Any) -> range:
    """Stage 3 cuts each weight evenly. The others cut all weights end to end, so a rank may have none."""
    if is_sharded(weight):
        size, count = weight.partition_numel(), weight.ds_numel
        return range(
            min(size * distributed.get_rank(), count), min(size * (distributed.get_rank() + 1), count)
        )
    if weight._hp_mapping is None:
        return range(0)
    address = weight._hp_mapping.lp_fragment_address
    return range(address.start, address.start + address.numel)


def _own_values(weight: Any, moment: str | None) -> Tensor:
    """At stage 3 they may end with padding."""
    if not is_sharded(weight):
        return weight._hp_mapping.get_hp_fragment(moment)
    if moment is None:
        return utils.safe_get_local_fp32_param(weight)
    return utils.safe_get_local_optimizer_state(weight, moment)


def _set_own_values(weight: Any, moment: str | None, values: Tensor) -> None:
    if not is_sharded(weight):
        _own_values(weight, moment).copy_(values)
        return
    padded = nn.functional.pad(values, (0, weight.partition_numel() - len(values)))
    if moment is None:
        utils.safe_set_local_fp32_param(weight, padded)
    else:
        utils.safe_set_local_optimizer_state(weight, padded, moment)
