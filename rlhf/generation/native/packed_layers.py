"""Faster decoding on a CPU: each linear layer runs on a packed copy of its weight, with the adapter merged.

The copy is rebuilt from the untouched base, so nothing drifts. bf16 models are left alone, because a
merge in bf16 rounds small updates away.
"""

from functools import partial

import torch
from torch import nn

from rlhf.models import onednn


@torch.no_grad()
def pack_layers(model: nn.Module, trainable_only: bool = False) -> None:
    """Replaces the layers' `forward`. Call it again whenever weights change."""
    for layer in onednn.eligible_layers(model):
        if trainable_only and not any(parameter.requires_grad for parameter in layer.module.parameters()):
            continue
        weight = layer.weight
        if adapter := layer.adapter():
            down, up, scale = adapter
            weight = torch.addmm(weight, up, down, alpha=scale)
        layer.module.forward = partial(onednn.product, weight=onednn.pack(weight), bias=layer.base.bias)
