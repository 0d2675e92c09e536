"""AdamW on one device. Weights, gradients and moments are fp32 here even when the model is bf16."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from rlhf.recipe.schema import TrainSettings

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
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
        matrices = [master for master in self._masters.values() if master.ndim > 1]
        vectors = [master for master in self._masters.values() if master.ndim <= 1]
        self._adam = torch.optim.AdamW(
            [
                {"params": matrices, "weight_decay": settings.weight_decay},
                {"params": vectors, "weight_decay": 0},
            ],
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            fused=True,
        )
        for master in self._masters.values():
            moments = {moment: torch.zeros_like(master) for moment in _MOMENTS}
            self._adam.state[master] = {"step": master.new_zeros(()), **moments}

    def gradients(self) -> dict[str, Tensor]:
        """What the backward passes since the last step have added up, before clipping."""
        return {name: master.grad for name, master in self._masters.items() if master.grad is not None}

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing was changed."""
        norm = nn.utils.get_total_norm(self.gradients().values())
        if math.isfinite(norm):
            if self._max_grad_norm is not None:
                nn.utils.clip_grads_with_norm_(self._masters.values(), self._max_grad_norm, norm)
            for group in self._adam.param_groups:
                group["lr"] = learning_rate
            self._adam.step()
            self._publish()
        self._adam.zero_grad(set_to_none=False)
        return float(norm)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, as `NAME`, `NAME/exp_avg`, `NAME/exp_avg_sq` and `NAME/step`."""
        state = {name: master.detach() for name, master in self._masters.items()}
        for name, master in self._masters.items():
            state |= {f"{name}/{part}": tensor for part, tensor in self._adam.state[master].items()}
        return state

    @torch.no_grad()
    def restore(self, read: Callable[[str], Tensor]) -> None:
        """`read` gives the saved tensor for each key of `state`, one at a time."""
        for key, tensor in self.state().items():
            tensor.copy_(read(key))
        self._publish()

    def _publish(self) -> None:
        for name, parameter in self._parameters.items():
            if self._masters[name] is not parameter:
                parameter.copy_(self._masters[name])


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert master.grad is not None and parameter.grad is not None
    master.grad.add_(parameter.grad)
    parameter.grad = None
