"""fp32 matrix products through oneDNN, which on many CPUs is much faster than torch's default library.

The operators are private to torch. They are tried once, and where they fail the stock layers run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_TYPICAL_ROWS = 32


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs: [..., in]; weight: [out, in], plain or packed. No gradient."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def pack(weight: Tensor) -> Tensor:
    """A copy in the layout that is fastest for a few rows at a time."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _TYPICAL_ROWS)


@cache
def is_available() -> bool:
    weight, inputs = torch.arange(12.0).view(3, 4), torch.arange(8.0).view(2, 4)
    try:
        layouts = (weight, weight.T.contiguous().T, pack(weight))
        return all(torch.allclose(product(inputs, layout), inputs @ weight.T) for layout in layouts)
    except (AttributeError, RuntimeError):
        return False


@dataclass(frozen=True)
class LinearLayer:
    """A linear layer of the model, with or without an adapter around it."""

    module: Any
    base: nn.Linear | Conv1D

    @property
    def weight(self) -> Tensor:
        """[out, in]"""
        return self.base.weight.T if isinstance(self.base, Conv1D) else self.base.weight

    def adapter(self) -> tuple[Tensor, Tensor, float] | None:
        """The adapter that is on, as down [rank, in], up [out, rank] and their scale."""
        if self.module is self.base or self.module.disable_adapters:
            return None
        for name in self.module.active_adapters:
            if name in self.module.lora_A:
                return (
                    self.module.lora_A[name].weight,
                    self.module.lora_B[name].weight,
                    self.module.scaling[name],
                )
        return None


def eligible_layers(module: nn.Module) -> Iterator[LinearLayer]:
    """The fp32 CPU layers below `module` that are exactly a product, plus at most a plain LoRA term."""
    for child in module.children():
        base = child.get_base_layer() if isinstance(child, LoraLinear) and not child.lora_variant else child
        # A subclass, such as a router that also picks experts, may do more than a product.
        if isinstance(base, nn.Linear | Conv1D) and type(base) in (nn.Linear, Conv1D):
            if base.weight.dtype == torch.float32 and base.weight.is_cpu and is_available():
                yield LinearLayer(child, base)
        elif not hasattr(child, "base_layer"):  # any other kind of adapter is left whole
            yield from eligible_layers(child)
