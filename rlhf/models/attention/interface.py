"""The attention function that stock models call in place of their own.

A model passes unknown keyword arguments down to its attention function. So the caller of the model
hands it an `attend` object that knows which token sees which: a token tree in the learner, the
key-value cache in the native engine.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

ATTENTION_NAME = "rlhf_tree"
# The kinds of layer that the tree reproduces, by the names in a model's config.
ATTENTION_KINDS = ("full_attention", "sliding_attention", "attention")
RECURRENT_KINDS = ("linear_attention", "conv", "mamba")
TREE_KINDS = (*ATTENTION_KINDS, *RECURRENT_KINDS, "mlp", "moe")


@dataclass(frozen=True)
class AttentionLayer:
    """The settings of one attention layer, as our attention functions need them."""

    index: int
    window: int | None  # measured in depth
    scale: float
    softcap: float | None


class Attend(Protocol):
    """An attention function for one forward pass, which every layer calls."""

    def __call__(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """query: [tokens, heads, dim]; key, value: [tokens, kv_heads, dim]; sinks: [heads].

        Returns [tokens, heads, dim].
        """


def layer_kinds(config: PreTrainedConfig) -> list[str]:
    """The kind of each decoder layer, such as `full_attention` or `linear_attention`."""
    stated = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return list(stated or ["full_attention"] * config.num_hidden_layers)


def first_layers_config(config: PreTrainedConfig) -> Any:
    """The text decoder's config. Where its layers differ in size, as Gemma 4's do, that of the first."""
    text = config.get_text_config()
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """Read from the config, since some models pass their attention function no window."""
    window = getattr(config, "sliding_window", None) or None
    if layer_types := getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else None for kind in layer_types]
    return [window if getattr(config, "use_sliding_window", True) else None] * config.num_hidden_layers


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    windows: list[int | None],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query, key and value are [1, heads, tokens, dim]."""
    if attention_mask is not None:
        raise ValueError("the model builds an attention mask of its own")
    index: Any = module.layer_idx
    layer = AttentionLayer(index, windows[index], scaling or query.shape[-1] ** -0.5, softcap)
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(layer, query, key, value, s_aux)[None], None


AttentionInterface.register(ATTENTION_NAME, _attention_function)
