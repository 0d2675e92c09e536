"""AdamW on one device, and the offloading of its moments. It works in fp32 even when the model is bf16."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.backend import MOMENTS, Fragment, ReadState
from rlhf.models.shards import full_shape
from rlhf.recipe.train import TrainSettings


def adam_groups(weights: list[Tensor], settings: TrainSettings) -> list[dict[str, Any]]:
    """The parameter groups for AdamW, in which only matrices have weight decay."""
    shared = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
    matrices = [weight for weight in weights if len(full_shape(weight)) > 1]
    vectors = [weight for weight in weights if len(full_shape(weight)) <= 1]
    groups = ((matrices, settings.weight_decay), (vectors, 0.0))
    return [{"params": members, "weight_decay": decay, **shared} for members, decay in groups if members]


def new_adam_state(weight: Tensor) -> dict[str, Tensor]:
    """Adam's state for a weight before its first step."""
    return {**{moment: torch.zeros_like(weight) for moment in MOMENTS}, "step": weight.new_zeros(())}


class Optimizer:
    """One role's AdamW, with gradient clipping and fp32 state."""

    def __init__(self, parameters: dict[str, nn.Parameter], settings: TrainSettings) -> None:
        self._parameters = parameters
        self._max_grad_norm = settings.max_grad_norm
        self._masters: dict[str, Tensor] = dict(parameters)
        for name, parameter in parameters.items():
            if parameter.dtype != torch.float32:
                self._masters[name] = parameter.detach().float()
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self._masters[name]))
        # Weights that no token reaches get a gradient of zero, not none, so every moment has the same age.
        for master in self._masters.values():
            master.grad = torch.zeros_like(master)
        self.adam = torch.optim.AdamW(adam_groups(list(self._masters.values()), settings), fused=True)
        for master in self._masters.values():
            self.adam.state[master] = new_adam_state(master)

    def gradients(self) -> dict[str, Tensor]:
        return {name: master.grad for name, master in self._masters.items() if master.grad is not None}

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        norm = nn.utils.get_total_norm(self.gradients().values())
        if math.isfinite(reported := float(norm)):  # the step's only wait for a GPU
            if self._max_grad_norm is not None:
                nn.utils.clip_grads_with_norm_(self._masters.values(), self._max_grad_norm, norm)
            for group in self.adam.param_groups:
                group["lr"] = learning_rate
            self.adam.step()
            self._publish()
        self.adam.zero_grad(set_to_none=False)
        return reported

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Each weight and its moments, whole."""
        for name, master in self._masters.items():
            yield name, master.detach()
            yield from ((f"{name}/{part}", tensor) for part, tensor in self.adam.state[master].items())

    def fragments(self) -> Iterator[Fragment]:
        return ((key, None, tensor) for key, tensor in self.state())

    @torch.no_grad()
    def restore(self, read: ReadState) -> None:
        for key, tensor in self.state():
            tensor.copy_(read(key, 0, tensor.numel()).view_as(tensor))
        self._publish()

    @torch.no_grad()
    def rewrite(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        self._parameters[name].copy_(self._masters[name].copy_(change(self._masters[name])))

    def _publish(self) -> None:
        for name, parameter in self._parameters.items():
            if self._masters[name] is not parameter:
                parameter.copy_(self._masters[name])


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert master.grad is not None and parameter.grad is not None
    master.grad.add_(parameter.grad)
    parameter.grad = None


def moments_of(adam: torch.optim.Optimizer) -> list[Tensor]:
    """All of Adam's first and second moments."""
    return [state[moment] for state in adam.state.values() for moment in MOMENTS]


class Offload:
    """Frees the memory behind some tensors, and later restores it. They must not be used in between.

    The tensors themselves stay, so the views that ZeRO keeps of them stay valid too. The host's buffers are
    pinned, which makes the copies several times faster, and are kept, since pinning takes longer than a copy.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors, self._buffers, self._is_away = tensors, list[Tensor](), False
        self._bytes = [each.untyped_storage().nbytes() for each in tensors]

    def to_host(self) -> None:
        """Moves the tensors' contents to the host, and frees their GPU memory."""
        if self._is_away or not self._tensors:
            return
        on_gpu = self._tensors[0].is_cuda
        self._buffers = self._buffers or [
            torch.empty(each.shape, dtype=each.dtype, pin_memory=on_gpu) for each in self._tensors
        ]
        for buffer, tensor in zip(self._buffers, self._tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize()
        for tensor in self._tensors:
            tensor.untyped_storage().resize_(0)
        self._is_away = True

    def to_device(self) -> None:
        """The copies only join the GPU's queue, ahead of whatever reads the tensors."""
        if self._is_away:
            for buffer, tensor, size in zip(self._buffers, self._tensors, self._bytes, strict=True):
                tensor.untyped_storage().resize_(size)
                tensor.copy_(buffer, non_blocking=True)
            self._is_away = False
