"""The counts that a model's memory follows from."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModel
from transformers.pytorch_utils import Conv1D

from rlhf.models.adapters import default_targets
from rlhf.models.description import build_skeleton, describe_model
from rlhf.models.fused_decoder import KNOWN_MODELS
from rlhf.recipe.models import ModelSettings

_QUANTIZED_BYTES = {"4bit": 0.57, "8bit": 1.0}  # NF4 keeps a scale for every 64 values


@dataclass(frozen=True)
class Sizes:
    """In values, not bytes."""

    weights: int
    linear: int  # in the decoder's plain linear layers
    largest: int  # one weight
    adapter: int
    layers: int
    width: int
    vocabulary: int
    kept_per_layer: int  # for one token's backward pass, with frozen weights
    spared_by_fusing: int  # of those
    queries: int  # of one token
    cached_per_token: int  # keys and values, in all layers

    @classmethod
    def of(cls, settings: ModelSettings, is_classifier: bool = False) -> "Sizes":
        description = describe_model(settings)
        if is_classifier:
            with torch.device("meta"):
                model = AutoModel.from_config(
                    copy.deepcopy(description.config), trust_remote_code=settings.trust_remote_code
                )
        else:
            model = build_skeleton(settings, description)
        saved, lora = description.source.adapter, settings.lora
        rank, named = (
            (saved.r, saved.target_modules)
            if saved
            else (lora.rank, lora.target_modules)
            if lora
            else (0, None)
        )
        plain = [] if is_classifier else default_targets(model)
        endings = tuple(f".{name}" for name in (plain if not named or isinstance(named, str) else named))
        shapes = {
            name: each.weight.shape
            for name, each in model.named_modules()
            if isinstance(each, nn.Linear | Conv1D)
        }

        config: Any = description.config.get_text_config()
        width, layers, heads = (
            config.hidden_size,
            config.num_hidden_layers,
            getattr(config, "num_attention_heads", 1),
        )
        head = getattr(config, "head_dim", None) or width // heads
        queries, keys = heads * head, (getattr(config, "num_key_value_heads", None) or heads) * head
        inner = getattr(config, "intermediate_size", None) or 4 * width
        if experts := getattr(config, "num_experts_per_tok", None):
            inner = experts * (getattr(config, "moe_intermediate_size", None) or inner)
        return cls(
            weights=sum(each.numel() for each in model.parameters()),
            linear=sum(shapes[name].numel() for name in plain),
            largest=max(each.numel() for each in model.parameters()),
            adapter=rank * sum(sum(shape) for name, shape in shapes.items() if f".{name}".endswith(endings)),
            layers=layers,
            width=width,
            vocabulary=config.vocab_size,
            # Two norms' inputs and outputs; attention's inputs and output; the gated layer's four products.
            kept_per_layer=4 * width + 2 * (queries + keys) + 4 * inner,
            spared_by_fusing=2 * inner * (settings.fast_paths and config.model_type in KNOWN_MODELS),
            queries=queries,
            cached_per_token=2 * keys * layers,
        )

    def weight_bytes(self, settings: ModelSettings, on_gpu: bool) -> float:
        each = value_bytes(settings, on_gpu)
        return (self.weights - self.linear) * each + self.linear * _QUANTIZED_BYTES.get(
            settings.quantization or "", each
        )


def value_bytes(settings: ModelSettings, on_gpu: bool) -> int:
    return 2 if settings.dtype == "bfloat16" or (settings.dtype == "auto" and on_gpu) else 4
