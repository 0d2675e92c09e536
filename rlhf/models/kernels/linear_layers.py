"""Finds the layers that are exactly a product, plus at most a plain LoRA term, and replaces their passes.

The replacements read weights directly, so they are for a model that is held whole.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Passes = dict[nn.Module, Callable[..., Tensor]]  # each stands in for that module's `forward`


class Adapter(NamedTuple):
    """The matrices and the scale of one layer's LoRA adapter."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float


@dataclass(frozen=True)
class LinearLayer:
    """A stock linear layer, with or without LoRA, as the fused kernels see it."""

    module: Any  # `base`, or the adapters around it
    base: nn.Linear | Conv1D

    @classmethod
    def of(cls, module: nn.Module) -> "LinearLayer | None":
        """Describes a module that is a plain product with at most a plain LoRA term. Otherwise None."""
        is_adapted = isinstance(module, LoraLinear) and not module.lora_variant
        base: Any = module.base_layer if is_adapted else module
        # A subclass, such as a router that also picks experts, may do more than a product.
        return cls(module, base) if type(base) in (nn.Linear, Conv1D) else None

    @property
    def weight(self) -> Tensor:
        """[out, in]"""
        return self.base.weight.T if isinstance(self.base, Conv1D) else self.base.weight

    def move_weight(self, place: Tensor) -> None:
        """Copies the weight to `place`, [out, in], and makes it a view of that."""
        place.copy_(self.weight)
        self.base.weight.data = place.T if isinstance(self.base, Conv1D) else place

    @property
    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.base.parameters())

    @property
    def largest_rank(self) -> int:
        """Of all its adapters, on or off."""
        return 0 if self.module is self.base else max(self.module.r.values(), default=0)

    def adapter(self) -> Adapter | None:
        """The one that is on."""
        module = self.module
        for name in () if module is self.base or module.disable_adapters else module.active_adapters:
            if name in module.lora_A:
                return Adapter(module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name])
        return None


class Linears(Protocol):
    """Layers that read the same input."""

    def __call__(self, inputs: Tensor, gate: Tensor | None = None) -> Sequence[Tensor]:
        """inputs, gate: [rows, in]. With a gate, the layers read silu(gate) * inputs."""


def linear_layers(module: nn.Module) -> Iterator[LinearLayer]:
    """Yields the layers below a module whose passes can be replaced."""
    for child in module.children():
        if layer := LinearLayer.of(child):
            yield layer
        elif not hasattr(child, "base_layer"):  # any other kind of adapter is left whole
            yield from linear_layers(child)


def as_pass(replacement: Linears) -> Callable[[Tensor], Tensor]:
    """The `forward` of a single layer."""
    return partial(_in_any_shape, replacement)


@contextmanager
def using_passes(passes: Passes) -> Iterator[None]:
    """Only for a while, since an engine and a learner that share a model each have passes of their own."""
    earlier = [(vars(module), module.forward) for module in passes]
    for module, forward in passes.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for attributes, forward in earlier:
            attributes["forward"] = forward


def _in_any_shape(replacement: Linears, inputs: Tensor) -> Tensor:
    (outputs,) = replacement(inputs.reshape(-1, inputs.shape[-1]))
    return outputs.contiguous().view(*inputs.shape[:-1], outputs.shape[1])
