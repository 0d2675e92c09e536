"""The useful floating-point operations of a training pass, and the rates that GPUs are rated for.

Only matrix products count, once for each distinct token. Padding, recomputation, the experts that a token
does not visit, and gradients of frozen weights do not.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from torch import nn

from rlhf.episode import Identities
from rlhf.models.attention.interface import first_layers_config, layer_kinds, layer_windows
from rlhf.models.attention.tree import Indices, common_prefix_length
from rlhf.models.shards import full_shape

# Dense bf16, from the makers' data sheets. A name that contains another stands before it.
_RATED_TERAFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H800 PCIe": 756,
    **dict.fromkeys(("GH200", "H200", "H100", "H800"), 989),
    **dict.fromkeys(("A100", "A800"), 312),
    "L40S": 362,
    "L40": 181,
    "A40": 150,
    "A10": 125,
    "L4": 121,
}


def rated_flops(device_name: str) -> float | None:
    """The dense bf16 FLOPs a second of the GPU with this name. None if it is unknown, or a MIG slice."""
    words = set(re.findall(r"\w+", device_name))
    known = (rate for name, rate in _RATED_TERAFLOPS.items() if words.issuperset(name.split()))
    return None if "MIG" in words else next((rate * 1e12 for rate in known), None)


@dataclass(frozen=True)
class PassShape:
    """The tokens that a pass computes: of each sequence, those from `starts` up to `ends`."""

    starts: Indices
    ends: Indices
    head_rows: int  # the log-probabilities that it reads

    @classmethod
    def of(cls, sequences: list[Identities], head_rows: int, share_prefixes: bool = True) -> "PassShape":
        """Measures the pass that would compute these sequences."""
        ordered = sorted(sequences, key=np.ndarray.tobytes)
        shared = np.array([0, *starmap(common_prefix_length, pairwise(ordered))])
        return cls(shared * share_prefixes, np.array([len(each) for each in ordered]), head_rows)

    @property
    def tokens(self) -> int:
        return int((self.ends - self.starts).sum())

    def attended_pairs(self, window: int | None) -> int:
        """How many keys its queries see, in one layer."""

        def up_to(lengths: Indices) -> int:
            rising = lengths if window is None else np.minimum(lengths, window)
            return int((rising * (rising + 1) // 2 + (lengths - rising) * rising).sum())

        return up_to(self.ends) - up_to(self.starts)


@dataclass(frozen=True)
class TrainingFlops:
    """What a forward and a backward pass of one role cost."""

    per_token: float
    per_head_row: float
    per_attended_pair: dict[int | None, float]  # by window, in all the layers that have it

    @classmethod
    def of(cls, model: Any, adapter_values: int | None) -> "TrainingFlops":
        """`adapter_values` is the size of the adapter that trains, or None if all weights do.

        Only shapes are read, so the model may be sharded, quantized or on the meta device.
        """
        config = first_layers_config(model.config)
        # A weight costs 2 forward, 2 for the input's gradient, and 2 for its own.
        per_weight = 6 if adapter_values is None else 4
        query = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
        heads = getattr(config, "num_attention_heads", 0)
        query = query or config.hidden_size // max(heads, 1)
        per_pair = 6 * heads * (query + (getattr(config, "v_head_dim", None) or query))
        windows = layer_windows(config)
        kinds = layer_kinds(config)
        attending = Counter(
            window
            for window, kind in zip(windows, kinds, strict=True)
            if kind.endswith("attention") and kind != "linear_attention"
        )
        return cls(
            per_token=per_weight * _active_weights(model) + 6 * (adapter_values or 0),
            per_head_row=per_weight * full_shape(model.get_output_embeddings().weight).numel(),
            per_attended_pair={window: per_pair * layers for window, layers in attending.items()},
        )

    def in_pass(self, shape: PassShape) -> float:
        """The FLOPs of one forward and backward pass of that shape."""
        attention = sum(n * shape.attended_pairs(window) for window, n in self.per_attended_pair.items())
        return self.per_token * shape.tokens + self.per_head_row * shape.head_rows + attention


def _active_weights(model: Any) -> float:
    """The values in the decoder's matrices that one token is multiplied by."""
    config, total = model.config.get_text_config(), 0.0
    counts = (getattr(config, key, None) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
    visited = (getattr(config, "num_experts_per_tok", None) or 1) / next(filter(None, counts), 1)
    for name, module in model.get_decoder().named_modules():
        if isinstance(module, nn.Embedding) or "lora_" in name or module is model.get_output_embeddings():
            continue
        if isinstance(module, nn.Linear):  # a quantized weight is packed into another shape
            size = module.in_features * module.out_features
        else:
            shapes = (full_shape(w) for key, w in module.named_parameters(recurse=False) if "bias" not in key)
            size = sum(shape.numel() for shape in shapes if len(shape) > 1)
        total += size * (visited if "experts" in name.split(".") else 1)
    return total
