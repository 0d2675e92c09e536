"""One DeepSpeed engine for all the roles on a backbone."""

import logging
import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import deepspeed
import torch
from torch import Tensor, distributed, nn

from rlhf.device import to_device
from rlhf.errors import InputError, RunError
from rlhf.learning.optimizer import moments_of
from rlhf.learning.zero.config import deepspeed_config
from rlhf.learning.zero.optimizer import AdamByRole, ZeroOptimizer
from rlhf.models.backend import Outputs, RoleOptimizer, Trained
from rlhf.models.loading import default_device
from rlhf.models.shards import Shard, is_sharded
from rlhf.recipe.cluster import LearnerSettings


class _Root(nn.Module):
    """DeepSpeed watches one module's forward pass. Ours is whatever it is handed."""

    def __init__(self, model: nn.Module | None, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.model = model
        known = set(self.parameters())
        for index, weight in enumerate(each for each in weights if each not in known):
            self.register_parameter(f"weight{index}", weight)

    def forward(self, compute: Callable[[], Outputs]) -> Outputs:
        return compute()


class Zero:
    """The learner's data-parallel back end, on DeepSpeed ZeRO."""

    def __init__(self, settings: LearnerSettings) -> None:
        """The runtime has already joined this process to its group."""
        self._settings, self._ranks = settings, distributed.get_world_size()
        self.rank: int | None = distributed.get_rank()
        self.is_rank_zero = self.rank == 0
        os.environ.update(RANK=str(distributed.get_rank()), WORLD_SIZE=str(self._ranks), LOCAL_RANK="0")
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "`torch.distributed.", FutureWarning)  # about DeepSpeed's calls
        # On a CPU it would first compile a shared-memory all-reduce, which ZeRO never calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(distributed.get_backend(), dist_init_required=False)
        self.shard: Shard | None = None
        if settings.zero_stage == 3:
            size = settings.base_shards  # the controller's deadline comes before this one
            neighbours = distributed.new_subgroups(size, timeout=timedelta(days=1))[0] if size else None
            self.shard = self._sharder(neighbours)

    def _sharder(self, group: distributed.ProcessGroup | None) -> Shard:
        config = deepspeed_config(self._settings, trained=[])
        sharder = deepspeed.zero.Init(nn.Module(), data_parallel_group=group, config_dict_or_path=config)
        return lambda weight: sharder._convert_to_zero_parameters([weight])

    def start(self, model: nn.Module, trained: dict[str, Trained]) -> dict[str, RoleOptimizer]:
        self._weights = [weight for each in trained.values() for weight in each.weights.values()]
        in_bf16 = any(weight.dtype == torch.bfloat16 for weight in self._weights)
        for weight in self._weights if in_bf16 else ():
            weight.data = weight.data.bfloat16()  # a scalar head; ZeRO trains one dtype
        # Below stage 3, frozen weights are none of DeepSpeed's business.
        root = _Root(model if self.shard else None, self._weights)
        if self.shard:
            self._shard_the_rest(root, model)
        adam = AdamByRole(trained) if trained else None
        config = deepspeed_config(self._settings, list(trained.values()))
        try:
            self._engine: Any = deepspeed.initialize(model=root, optimizer=adam, config=config)[0]
        except ValueError as error:
            if not self._settings.deepspeed:
                raise
            raise InputError(f"DeepSpeed refused an option under 'deepspeed'. {error}") from None
        if adam is None:
            return {}
        self._settle(adam)
        return {
            role: ZeroOptimizer(self._engine, adam, role, each, lambda: self._settle(adam))
            for role, each in trained.items()
        }

    def _shard_the_rest(self, root: _Root, model: Any) -> None:
        shard = self._sharder(None)
        for weight in root.parameters():
            if not is_sharded(weight):
                shard(weight)
        for module in model.modules():
            # Gathered once with all that is in them, since ranks differ in their chunks and their experts.
            # Not a plain head: if it is tied, its gradient would be taken before the embedding's part is in.
            is_adapted_head = module is model.get_output_embeddings() and any(True for _ in module.children())
            if is_adapted_head or isinstance(getattr(module, "experts", None), nn.ModuleList):
                deepspeed.utils.set_z3_leaf_module(module, True)
            # A recurrent mixer reads its children's weights without calling them.
            if any(isinstance(child, nn.Conv1d) for child in module.children()):
                for weight in module.parameters():
                    deepspeed.zero.register_external_parameter(module, weight)

    def _settle(self, adam: AdamByRole) -> None:
        """A step that trains no role. It creates Adam's state, and copies the fp32 weights into the model."""
        # Stages 1 and 2 cannot end a backward pass that reached no weight.
        source = (
            torch.zeros(1, device=default_device(), requires_grad=True) if self.shard else self._weights[0]
        )
        with torch.enable_grad():
            self.backward(self.forward(lambda: source[:0].sum()), is_last=True)
        adam.role = None
        self._engine.step()

    def agree_on_passes(self, wanted: int) -> int:
        """At least one, since an update needs a backward pass even where no episode has a gradient."""
        count = to_device(max(wanted, 1), default_device())
        distributed.all_reduce(count, distributed.ReduceOp.MAX)
        return int(count)

    def forward(self, compute: Callable[[], Outputs]) -> Outputs:
        return self._engine(compute)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if torch.is_grad_enabled():
            self._engine.set_gradient_accumulation_boundary(is_last)
            self._engine.backward(loss * self._ranks)  # DeepSpeed takes the mean
            if self.shard and any(weight.grad is not None for weight in self._weights):
                raise RunError("ZeRO-3 missed a part of this model's gradient. Use zero_stage: 2.")

    def recover(self) -> bool:
        return False

    def moments(self) -> list[Tensor]:
        return moments_of(self._engine.basic_optimizer) if self._weights else []
