"""Watches which experts a mixture chooses, and for routing replay makes it choose the sampler's.

Only the choice is replayed. The weights of the chosen experts still come from the router, by its own code,
so it keeps its gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from rlhf.errors import InputError
from rlhf.models.shards import full_shape

# A per-token array, [tokens, layers, chosen]: 1 + the experts that computed the token before, or else 0.
ROUTES = "routes"


def fused_experts(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By name, the modules that hold a layer's experts as stacked matrices."""
    return {
        name: module
        for name, module in model.named_modules()
        if name.endswith(".experts")
        and any(len(full_shape(w)) == 3 for w in module.parameters(recurse=False))
    }


def expert_weights(model: PreTrainedModel) -> list[str]:
    """The names of the experts' stacked matrices."""
    return [
        f"{name}.{key}"
        for name, module in fused_experts(model).items()
        for key, weight in module.named_parameters(recurse=False)
        if len(full_shape(weight)) == 3
    ]


def as_route_arrays(experts: np.ndarray, context_length: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """A context's arrays and its reply's, from the experts that computed all their tokens but the last."""
    routes = np.concatenate([np.zeros_like(experts[:1]), experts + 1]).astype(np.int16)
    return {ROUTES: routes[:context_length]}, {ROUTES: routes[context_length:]}


class Routing:
    """The routers of one model, and what they chose in its last pass."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._chosen: dict[int, Tensor] = {}
        self._expert_count = 0
        # As `ROUTES`, but for each token of the pass itself. It stays set through the backward pass.
        self.replayed: Tensor | None = None
        for layer, (name, experts) in enumerate(fused_experts(model).items()):
            self._expert_count = full_shape(next(experts.parameters()))[0]
            experts.register_forward_pre_hook(partial(self._note, layer), with_kwargs=True)
            block = model.get_submodule(name.removesuffix(".experts"))
            router: Any = getattr(block, "router", None) or getattr(block, "gate", None)
            router = block if router is None or type(router) is nn.Linear else router
            router.forward = partial(self._route, layer, router.forward)

    @property
    def chosen(self) -> Tensor:
        """[tokens, layers, chosen]"""
        return torch.stack([self._chosen[layer] for layer in sorted(self._chosen)], dim=1)

    def loads(self, tokens: int) -> Tensor:
        """[layers, experts]: how many of the last pass's first tokens each expert computed."""
        chosen = self.chosen[:tokens].transpose(0, 1).flatten(1)
        return chosen.new_zeros(len(chosen), self._expert_count).scatter_add_(
            1, chosen, torch.ones_like(chosen)
        )

    def _note(self, layer: int, module: nn.Module, positional: Any, named: dict[str, Any]) -> None:
        given = (each for each in (*positional, *named.values()) if isinstance(each, Tensor))
        if (indices := next((each for each in given if not each.is_floating_point()), None)) is not None:
            self._chosen[layer] = indices

    def _route(self, layer: int, stock: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        if self.replayed is None:
            return stock(*positional, **named)
        with _Choosing(self.replayed[:, layer], self._expert_count) as choosing:
            result = stock(*positional, **named)
        if choosing.count != 1:
            raise InputError("This model's router does not pick its top k. Remove rollout.routing_replay.")
        return result


class _Choosing(TorchFunctionMode):
    """Makes a router's `topk` over the experts return the stated ones, with their own scores."""

    def __init__(self, routes: Tensor, expert_count: int) -> None:
        super().__init__()
        self._routes, self._expert_count, self.count = routes, expert_count, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_topk = function in (torch.topk, Tensor.topk) and args[0].shape[-1] == self._expert_count
        if not is_topk or result[1].shape != self._routes.shape:
            return result
        self.count += 1
        indices = torch.where(self._routes > 0, self._routes - 1, result[1])
        return torch.return_types.topk((args[0].gather(-1, indices), indices))
