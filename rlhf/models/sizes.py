"""The counts that a model's memory follows from."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from transformers import AutoModel
from transformers.pytorch_utils import Conv1D

from rlhf.models.adapters import default_targets, whole_modules
from rlhf.models.attention.interface import RECURRENT_KINDS, first_layers_config, layer_kinds
from rlhf.models.attention.tree_attention import MAX_KEPT
from rlhf.models.description import build_skeleton, describe_model
from rlhf.models.experts import expert_weights
from rlhf.models.head import CHUNK_LOGITS
from rlhf.models.kernels.fused_decoder import KNOWN_MODELS
from rlhf.models.recurrent.mixers import find_mixers, state_size
from rlhf.models.role import RoleSpec
from rlhf.recipe.models import ModelSettings

_QUANTIZED_BYTES = {"4bit": 0.57, "8bit": 1.0}  # NF4 keeps a scale for every 64 values
_LOGIT_COPIES = 4  # logits, log-probabilities, and the gradients of both


@dataclass(frozen=True)
class Sizes:
    """What the planner and the automatic token budget know of a model. The fields are values, not bytes."""

    weights: int
    linear: int  # in the decoder's plain linear layers
    largest: int  # one weight
    adapter: int
    layers: int
    width: int
    vocabulary: int
    kept_per_layer: int  # for one token's backward pass, with frozen weights
    normalised: int  # of those, the norms' inputs
    spared_by_fusing: int  # of those
    adapted_inputs: int  # of one token, in all the linear layers that have an adapter
    queries: int  # of one token
    cached_per_token: int  # keys and values, in all layers
    state: int  # of one sequence, in all recurrent layers

    @classmethod
    def of(cls, settings: ModelSettings, is_classifier: bool = False) -> "Sizes":
        """Counts a model's sizes from its configuration."""
        description = describe_model(settings)
        if is_classifier:
            with torch.device("meta"):
                model = AutoModel.from_config(
                    copy.deepcopy(description.config), trust_remote_code=settings.trust_remote_code
                )
        else:
            model = build_skeleton(settings, description)
        saved, lora = description.source.adapter, settings.lora
        asked = (lora.rank, lora.target_modules) if lora else (0, None)
        rank, named = (saved.r, saved.target_modules) if saved else asked
        plain = [] if is_classifier else default_targets(model)
        endings = tuple(f".{name}" for name in (plain if not named or isinstance(named, str) else named))
        shapes = {n: m.weight.shape for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}

        adapted = [shape for name, shape in shapes.items() if rank and f".{name}".endswith(endings)]
        whole = tuple(f".{name}." for name in whole_modules(description.source, lora))
        named_weights = model.named_parameters(remove_duplicate=False)
        in_whole = sum(w.numel() for name, w in named_weights if any(each in f".{name}" for each in whole))
        with_experts = saved.target_parameters if saved else lora and lora.experts
        stacks = [model.get_parameter(name).shape for name in expert_weights(model) if with_experts]

        config = first_layers_config(description.config)
        width = config.hidden_size
        layers = config.num_hidden_layers
        heads = getattr(config, "num_attention_heads", 1)
        head = getattr(config, "head_dim", None) or width // heads
        queries, keys = heads * head, (getattr(config, "num_key_value_heads", None) or heads) * head
        inner = getattr(config, "intermediate_size", None) or 4 * width
        if experts := getattr(config, "num_experts_per_tok", None) or 0:
            inner = getattr(config, "moe_intermediate_size", None) or inner
            inner *= experts + (getattr(config, "n_shared_experts", None) or 0)
            inner += getattr(config, "shared_expert_intermediate_size", None) or 0
        norms = [name for name, each in model.named_modules() if type(each).__name__.endswith("Norm")]
        of_heads = {"q_norm": queries, "k_norm": keys}
        normalised = sum(of_heads.get(name.rpartition(".")[2], width) for name in norms[:-1]) // layers
        return cls(
            weights=sum(each.numel() for each in model.parameters()),
            linear=sum(shapes[name].numel() for name in plain),
            largest=max(each.numel() for each in model.parameters()),
            adapter=in_whole
            + rank * (sum(map(sum, adapted)) + sum(count * (a + b) for count, a, b in stacks)),
            layers=layers,
            width=width,
            vocabulary=config.vocab_size,
            # The norms' inputs, and two's outputs; attention's inputs and output; the gated layer's four
            # products; each expert's input and output.
            kept_per_layer=normalised + 2 * width + 2 * (queries + keys) + 4 * inner + 2 * experts * width,
            normalised=normalised,
            spared_by_fusing=2 * inner * (settings.fast_paths and config.model_type in KNOWN_MODELS),
            adapted_inputs=sum(shape[1] for shape in adapted),
            queries=queries,
            cached_per_token=2 * keys * sum(kind not in RECURRENT_KINDS for kind in layer_kinds(config)),
            state=0 if is_classifier else sum(map(state_size, find_mixers(model))),
        )

    def weight_bytes(self, settings: ModelSettings, on_gpu: bool) -> float:
        """The memory of its weights, in their dtype or quantized."""
        plain = value_bytes(settings, on_gpu)
        in_linear = _QUANTIZED_BYTES.get(settings.quantization or "", plain)
        return (self.weights - self.linear) * plain + self.linear * in_linear

    def pass_bytes(
        self, tokens: int, specs: list[RoleSpec], checkpointing: bool, is_sharded: bool, on_gpu: bool
    ) -> float:
        """What a pass of so many tokens holds at its peak, beside the weights and the optimiser."""
        first, trains = specs[0], any(spec.training for spec in specs)
        each, is_whole = value_bytes(first.model, on_gpu), bool(first.training) and first.model.lora is None
        layer: float = self.kept_per_layer
        if first.model.fast_paths and not (is_whole or first.model.quantization or is_sharded):
            layer -= self.spared_by_fusing
        elif each == 2:  # PEFT gives each adapter an fp32 copy of its input
            layer += 2 * self.adapted_inputs / self.layers
        # Norms work in fp32, and trained ones also keep their normalised input.
        layer += self.normalised * ((1 + is_whole) * 4 / each - 1)
        layer += 0 if on_gpu else MAX_KEPT // 2 * self.queries  # gathered keys, by the shape of the tree
        kept = self.layers * (self.width if checkpointing else layer) if trains else 0
        total = tokens * (kept + 2 * layer) * each
        if first.predicts_tokens:
            chunk = min(CHUNK_LOGITS["cuda" if on_gpu else "cpu"], tokens * self.vocabulary)
            total += 4 * _LOGIT_COPIES * chunk
        return total + 2 * self.largest * each * (is_whole + is_sharded)  # its gradient, its gathered copy


def value_bytes(settings: ModelSettings, on_gpu: bool) -> int:
    """The bytes of one weight or activation in the model's dtype."""
    return 2 if settings.dtype == "bfloat16" or (settings.dtype == "auto" and on_gpu) else 4
