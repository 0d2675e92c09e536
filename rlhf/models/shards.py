"""Weights that ZeRO-3 may have cut into shards. For whole weights, everything here does nothing."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

Shard = Callable[[nn.Parameter], None]  # leaves this process with only its part of a weight


def is_sharded(weight: Tensor) -> bool:
    """Whether ZeRO-3 manages this weight."""
    return hasattr(weight, "ds_id")


def full_shape(weight: Tensor) -> torch.Size:
    """The weight's shape before any sharding."""
    return getattr(weight, "ds_shape", weight.shape)


def count_weights(model: Any) -> int:
    """The number of the model's parameters, sharded or not."""
    if any(map(is_sharded, model.parameters())):
        return sum(full_shape(weight).numel() for weight in model.parameters())
    return model.num_parameters()  # which knows how quantized weights are packed


def gathered(weights: Iterable[Tensor], modify: bool = False) -> AbstractContextManager[Any]:
    """Inside, they are whole. All ranks must enter together."""
    if not (sharded := list(filter(is_sharded, weights))):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded, modifier_rank=0 if modify else None)


@contextmanager
def sharding_on_arrival(shard: Shard) -> Iterator[None]:
    """Cuts up each weight as stock transformers loads it, so that only one is ever whole."""

    def on_arrival(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and not weight.is_meta and not is_sharded(weight):
            shard(weight)

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads would read far ahead
    with nn.modules.module.register_module_parameter_registration_hook(on_arrival):
        yield
