"""A faster pass for the decoder layer that Llama, Mistral and Qwen share, on the stock layer's own weights.

Any other layer keeps its stock pass, with only its linear layers replaced.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models.attention.interface import ATTENTION_NAME, Attend, AttentionLayer, layer_windows
from rlhf.models.attention.tree import build_tree
from rlhf.models.attention.tree_attention import TreeAttention
from rlhf.models.fast_paths import agrees, noise, with_gradients
from rlhf.models.kernels.elementwise import add_and_norm, rms_norm, rotate
from rlhf.models.kernels.linear_layers import LinearLayer, Linears, Passes, as_pass, linear_layers

# By name, since a relative may differ only where a probe would not look, as at late positions.
KNOWN_MODELS = ("llama", "mistral", "qwen2", "qwen3")
_BY_INPUT = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
_PROBE_TOKENS = 12
Combine = Callable[[list[LinearLayer]], Linears]


def fused_passes(model: Any, combine: Combine, differentiable: bool) -> Passes:
    """Every pass that it can replace. `combine` makes one operation of layers with the same input."""
    passes: Passes = {}
    if _is_known(model, differentiable):
        first, *others = model.base_model.layers
        if _is_exact(model, first, fused := _FusedLayer(first, combine), differentiable):
            passes = {first: fused} | {layer: _FusedLayer(layer, combine) for layer in others}
    inside = {module for layer in passes for module in layer.modules()}
    for each in linear_layers(model):
        if each.module not in inside and (each.is_frozen or not differentiable):
            passes[each.module] = as_pass(combine([each]))
    return passes


class _FusedLayer:
    def __init__(self, layer: Any, combine: Combine) -> None:
        self._layer = layer
        self._qkv, self._output, self._gate_and_up, self._down = map(combine, _linears_of(layer))

    def __call__(
        self,
        hidden_states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attend: Attend,
        windows: list[int | None],
        **_: Any,
    ) -> Tensor:
        """hidden_states: [1, tokens, width]."""
        layer, hidden = self._layer, hidden_states.squeeze(0)
        attention, (cos, sin) = layer.self_attn, position_embeddings
        index, dim = attention.layer_idx, attention.head_dim
        angles = cos[0, :, None], sin[0, :, None, : dim // 2]
        hidden, normed = add_and_norm(hidden, None, *_of_norm(layer.input_layernorm))
        projected = self._qkv(normed)
        heads = (each.view(each.shape[0], -1, dim) for each in projected)
        query, key, value = (each.contiguous() if each.is_cpu else each for each in heads)
        if hasattr(attention, "q_norm"):
            query = rms_norm(query, *_of_norm(attention.q_norm))
            key = rms_norm(key, *_of_norm(attention.k_norm))
        settings = AttentionLayer(index, windows[index], attention.scaling, None)
        attended = attend(settings, rotate(query, *angles), rotate(key, *angles), value, None)
        (change,) = self._output(attended.flatten(1))
        hidden, normed = add_and_norm(hidden, change, *_of_norm(layer.post_attention_layernorm))
        gate, up = self._gate_and_up(normed)
        return (hidden + self._down(up, gate)[0]).unsqueeze(0)


def _of_norm(module: Any) -> tuple[Tensor, float]:
    return module.weight, module.variance_epsilon


def _linears_of(layer: Any) -> list[Any]:
    return [[LinearLayer.of(layer.get_submodule(name)) for name in names] for names in _BY_INPUT]


def _is_known(model: Any, differentiable: bool) -> bool:
    config = model.config
    is_stock = type(model).__module__.startswith("transformers.models.") and config.model_type in KNOWN_MODELS
    if not (is_stock and config.hidden_act == "silu" and config._attn_implementation == ATTENTION_NAME):
        return False
    return all(
        all(map(all, _linears_of(layer)))
        and not (
            differentiable and any(w.requires_grad for n, w in layer.named_parameters() if "lora_" not in n)
        )
        for layer in model.base_model.layers
    )


def _is_exact(model: Any, stock: Any, fused: _FusedLayer, differentiable: bool) -> bool:
    tree = build_tree([np.arange(_PROBE_TOKENS, dtype=np.int32)])
    hidden = noise(stock.input_layernorm.weight, 1, _PROBE_TOKENS, model.config.hidden_size)
    depth = torch.tensor(tree.depth, device=model.device)[None]
    context = {
        "position_embeddings": model.base_model.rotary_emb(hidden, depth),
        "attend": TreeAttention(tree, model.device),
        "windows": layer_windows(model.config),
    }

    @torch.no_grad()
    def probe(forward: Callable[..., Tensor]) -> list[Tensor]:
        def change(hidden: Tensor) -> Tensor:
            return forward(hidden, **context)

        return with_gradients(change, hidden) if differentiable else [change(hidden)]

    return agrees("the fused decoder layer", partial(probe, fused), partial(probe, stock), model.dtype)
