"""Faster fp32 linear layers for decoding on a CPU: the adapter merged in, the weight packed for oneDNN.

The packed weight is a copy that is rebuilt from the untouched base, so nothing drifts. bf16 models
are left alone, because a merge in bf16 rounds small updates away.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_TYPICAL_ROWS = 32


def pack_linear_layers(module: nn.Module, trainable_only: bool = False) -> None:
    """Replaces the `forward` of each linear layer below `module`. Call it again when weights change."""
    for child in module.children():
        if not isinstance(child, LoraLinear | nn.Linear | Conv1D):
            # The parts of another kind of adapter are read directly, so they must stay as they are.
            if not hasattr(child, "base_layer"):
                pack_linear_layers(child, trainable_only)
        elif not trainable_only or any(parameter.requires_grad for parameter in child.parameters()):
            _pack(child)


@torch.no_grad()
def _pack(layer: nn.Module) -> None:
    base = layer.get_base_layer() if isinstance(layer, LoraLinear) else layer
    # A subclass, such as a router that also picks experts, may do more than a product.
    if type(base) not in (nn.Linear, Conv1D) or not _can_pack():
        return
    assert isinstance(base, nn.Linear | Conv1D)
    weight: Tensor = base.weight.T if isinstance(base, Conv1D) else base.weight
    if weight.dtype != torch.float32 or weight.device.type != "cpu":
        return
    if isinstance(layer, LoraLinear):
        for name in layer.active_adapters:
            up, down = layer.lora_B[name].weight, layer.lora_A[name].weight
            weight = torch.addmm(weight, up, down, alpha=layer.scaling[name])
    layer.forward = _packed_product(weight, base.bias)


def _packed_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _TYPICAL_ROWS)
    return partial(_multiply, packed, bias)


def _multiply(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")


@cache
def _can_pack() -> bool:
    """The operators are private to torch, so they are tried once. Without them the stock layers run."""
    weight, inputs = torch.arange(12.0).view(3, 4), torch.ones(2, 4)
    try:
        return torch.allclose(_packed_product(weight, None)(inputs), inputs @ weight.T)
    except (AttributeError, RuntimeError):
        return False
