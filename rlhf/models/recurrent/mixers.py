"""Finds a hybrid model's mixers, the recurrent or convolutional modules that stand in for attention.

A stock mixer takes each token to follow the one before it, which is false on a packed tree. So, as with
attention, the model's caller passes down a `mix` object that knows which token follows which.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.models.attention.interface import RECURRENT_KINDS, layer_kinds


class Mixer:
    """Replaces one mixer's `forward`. Without `mix`, it is the stock one."""

    def __init__(self, module: Any) -> None:
        self.module, self.index = module, int(module.layer_idx)
        self.stock: Callable[..., Tensor] = module.forward

    def __call__(self, hidden_states: Tensor, *, mix: "Mix | None" = None, **others: Any) -> Tensor:
        return self.stock(hidden_states, **others) if mix is None else mix(self, hidden_states[0])[None]


class Mix(Protocol):
    """Runs the mixers for one forward pass."""

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Takes and returns [tokens, width]."""


def find_mixers(model: PreTrainedModel) -> list[nn.Module]:
    """The modules of the recurrent layers that hold their convolution."""
    kinds = layer_kinds(model.config.get_text_config())
    recurrent = {index for index, kind in enumerate(kinds) if kind in RECURRENT_KINDS}
    return [
        module
        for module in model.get_decoder().modules()
        if getattr(module, "layer_idx", None) in recurrent
        and any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


def state_size(mixer: Any) -> int:
    """The values in one sequence's state: the convolution's window, and any matrix of each head."""
    window = sum(each.weight.numel() for each in mixer.children() if isinstance(each, nn.Conv1d))
    for sizes in (("num_v_heads", "head_k_dim", "head_v_dim"), ("intermediate_size", "ssm_state_size")):
        if all(hasattr(mixer, name) for name in sizes):
            return window + math.prod(getattr(mixer, name) for name in sizes)
    return window


def take_over_mixers(model: PreTrainedModel) -> None:
    """Makes each mixer honour `mix`."""
    modules: list[Any] = find_mixers(model)
    for module in modules:
        module.forward = Mixer(module)
