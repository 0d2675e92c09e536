"""Speeds up the estimate: a model's layers are alike, so the second stands for all later ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer

from benchmarks.roofline.device import Device

_PROBE_TOKENS = 2  # the product lists a model's layers in a pass of this length


@contextmanager
def repeating_one_layer(device: Device) -> Iterator[None]:
    """The first layer runs too, since it builds the masks and needs no gradient for its input."""
    run = Qwen2DecoderLayer.__call__

    def timed(layer: Any, hidden: Tensor, **context: Any) -> Tensor:
        with device.stopwatch:
            return call(layer, hidden, **context)

    def call(layer: Any, hidden: Tensor, **context: Any) -> Tensor:
        index, copies = layer.self_attn.layer_idx, layer.self_attn.config.num_hidden_layers - 2
        if index == 0 or hidden.shape[1] == _PROBE_TOKENS:
            return run(layer, hidden, **context)
        if index > 1:
            return hidden

        def start() -> None:
            device.log = []

        def repeat() -> None:
            log, device.log = device.log or [], None
            for step in log * copies:
                step()

        before = device.allocated
        output = run(layer, _Mark.apply(hidden, start, repeat, None), **context)
        # What the layer keeps for the backward pass, the others would keep too.
        kept = (
            hidden.new_empty(copies * (device.allocated - before), dtype=torch.uint8)
            if output.requires_grad
            else None
        )
        return _Mark.apply(output, repeat, start, kept)

    with patch.object(Qwen2DecoderLayer, "__call__", timed):
        yield


class _Mark(torch.autograd.Function):
    """Calls one function as the forward pass goes by, and another as the backward pass does."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        forwards: Callable[[], None],
        backwards: Callable[[], None],
        kept: Tensor | None,
    ) -> Tensor:
        forwards()
        ctx.backwards = backwards
        ctx.save_for_backward(kept)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.backwards()
        return gradient, None, None, None
