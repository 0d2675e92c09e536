"""A stock causal language model, which one or more roles share through their adapters."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.episode import Identities, MediaSpan
from rlhf.errors import InputError
from rlhf.models.adapters import Adapters, tower_names
from rlhf.models.allocator import keep_freed_memory, return_freed_memory
from rlhf.models.attention.decoder import States, row_states
from rlhf.models.attention.flex_attention import FlexTreeAttention, flex_is_exact
from rlhf.models.attention.sequence_parallel import SequenceParallel
from rlhf.models.attention.tree import Indices
from rlhf.models.attention.tree_attention import TreeAttention
from rlhf.models.description import describe_model, has_tower
from rlhf.models.experts import Routing, fused_experts
from rlhf.models.head import LanguageHead
from rlhf.models.kernels.fused_decoder import fused_passes
from rlhf.models.kernels.fused_linear import FusedLinears
from rlhf.models.kernels.joined_linear import JoinedLinears
from rlhf.models.kernels.linear_layers import LinearLayer
from rlhf.models.loading import load_weights
from rlhf.models.shards import Shard, full_shape
from rlhf.models.source import Source
from rlhf.models.tree_pass import TreePass
from rlhf.models.verification import choose_pass
from rlhf.models.vision.pass_images import accept_images
from rlhf.models.vision.tower import Tower
from rlhf.models.weights import fingerprint
from rlhf.recipe.models import ModelSettings


class Backbone:
    """A loaded model with its head and adapters. It stays in eval mode, which turns off all dropout."""

    def __init__(
        self, settings: ModelSettings, predicts_tokens: bool = True, shard: Shard | None = None
    ) -> None:
        """A sharded model cannot run yet, so call `choose_attention` when it can."""
        self.description, self.quantization = describe_model(settings), settings.quantization
        self.base, self.fast_paths = self.description.source.base, settings.fast_paths
        description, config = self.description, self.description.config
        eager = {"text_config": "eager"} if has_tower(config) else "eager"
        options: dict[str, Any] = {"config": config, "attn_implementation": eager}
        self.model, missing = load_weights(description.auto_class, self.base, settings, shard, **options)
        of_tower, body = tower_names(self.model), f"{self.model.base_model_prefix}."
        lacks_tower = not of_tower.isdisjoint(missing)
        missing = [name for name in missing if name not in of_tower]
        if missing := [name for name in missing if predicts_tokens or name.startswith(body)]:
            raise InputError(
                f"'{self.base.path}' lacks {len(missing)} weights of a language model, such as "
                f"{missing[0]}, which would start out random. Name a causal language model."
            )
        self.device = self.model.device
        if self.fast_paths and self.device.type == "cpu":
            keep_freed_memory()
        self.width: int = full_shape(self.model.get_output_embeddings().weight)[1]
        # Where the text has a class of its own, an adapter for that class fits this base too.
        counted = self.model.get_decoder() if description.has_text_class else self.model.base_model
        weights = list(counted.parameters())
        embedding = self.model.get_input_embeddings().weight
        self.fingerprints = {
            "unquantized_parts": fingerprint(
                each for each in weights if len(full_shape(each)) == 1 or each is embedding
            ),
            settings.quantization or "whole": fingerprint(weights),
        }
        self.head = LanguageHead(self.model, self.description.vocabulary_size, self.fast_paths)
        self.routing = Routing(self.model) if fused_experts(self.model) else None
        self.tower, self._is_sharded = None, shard is not None
        if description.images is not None:
            frozen = fingerprint(each for name, each in self.model.named_parameters() if name in of_tower)
            identity = (
                frozen,
                self.base,
                self.model.dtype,
                settings.quantization,
                description.processor_kwargs,
            )
            self.tower = Tower(self.model, description.images, repr(identity))
            self.tower.obstacle = "its files lack the tower's weights. Restore them" if lacks_tower else None
            accept_images(self.model.get_decoder())
        if shard is None:
            self.choose_attention()
        self.adapters = Adapters(self.model, self.base, settings.train_tower)
        self._joined: dict[tuple[LinearLayer, ...], JoinedLinears] = {}

    def choose_attention(self) -> None:
        """Probes whether the model can run on the token tree, and with which attention."""
        way = choose_pass(self.model, self.head, self.quantization == "8bit", self.fast_paths)
        # None where the token tree is exact; otherwise why this model runs as plain rows.
        self.plain_rows_reason = way if isinstance(way, str) else None
        use_flex = self.fast_paths and self.uses_tree and self.device.type == "cuda"
        attention = FlexTreeAttention if use_flex and flex_is_exact(self.model) else TreeAttention
        self.tree_pass = TreePass(
            self.model, attention, None if isinstance(way, str) else way.mixing, self.tower, self.routing
        )
        if self.tower is not None and self._is_sharded:
            self.tower.leave_shards()

    def split_passes(self, parallel: SequenceParallel) -> None:
        """From now on, this rank computes only its slice of each pass."""
        if not self.uses_tree:
            raise InputError(
                f"Remove sequence_parallel: this model cannot be split, as {self.plain_rows_reason}."
            )
        self.tree_pass = dataclasses.replace(self.tree_pass, parallel=parallel)

    def fuse_frozen_layers(self) -> None:
        """For a model that is held whole, once it is known which weights are trained."""
        if self.fast_paths:
            for module, forward in fused_passes(self.model, self.fuse_linears, differentiable=True).items():
                module.forward = forward

    def fuse_linears(self, layers: list[LinearLayer]) -> FusedLinears:
        """A learner and an engine on this backbone get the same one, since a weight can move only once."""
        if self.device.type == "cpu":
            return FusedLinears(layers)
        if (key := tuple(layers)) not in self._joined:
            self._joined[key] = JoinedLinears(layers)
        return self._joined[key]

    def share_frozen_weights(self, other: "Backbone") -> None:
        """Gives up its copy of each base weight that neither backbone trains, and reads the other's."""
        theirs = other._frozen_weights()
        for name, weight in self._frozen_weights().items():
            if name in theirs and torch.equal(weight, theirs[name]):
                weight.data = theirs[name].data
        return_freed_memory()

    def _frozen_weights(self) -> dict[str, nn.Parameter]:
        """By the names that they have without adapters. Quantized ones have state of their own."""
        return {
            name.replace(".base_layer", ""): weight
            for name, weight in self.model.named_parameters()
            if type(weight) is nn.Parameter and not weight.requires_grad and "lora_" not in name
        }

    @property
    def uses_tree(self) -> bool:
        return self.plain_rows_reason is None

    def load_adapter(self, source: Source) -> str:
        """Loads a saved adapter, after checking that it was made for this base."""
        recorded = source.record.base_fingerprints if source.record else {}
        if any(recorded.get(kind, own) != own for kind, own in self.fingerprints.items()):
            raise InputError(
                f"The adapter '{source.own.path}' was trained on another base than what '{self.base.path}' "
                "holds now. Restore that model, or train the adapter again."
            )
        return self.adapters.load(source)

    def states(
        self,
        sequences: list[Identities],
        positions: list[Indices],
        media: Sequence[Sequence[MediaSpan]] = (),
        routes: Sequence[np.ndarray | None] = (),
    ) -> States:
        """The final hidden states at each sequence's `positions`. What follows the last is not computed."""
        inputs = [tokens[: where[-1] + 1] for tokens, where in zip(sequences, positions, strict=True)]
        if self.uses_tree:
            return self.tree_pass.states(inputs, positions, media, routes)
        self.refuse_in_rows(any(media))
        return row_states(self.model, inputs, positions)

    def refuse_in_rows(self, has_images: bool) -> None:
        """Images need the token tree."""
        if has_images:
            raise InputError(
                f"'{self.base.path}' cannot be given images, because {self.plain_rows_reason}. "
                "Name a vision-language model that runs on the token tree."
            )

    def checkpoint_activations(self) -> None:
        """The stock switch works only in training mode, where dropout is on."""
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        if not layers:
            raise InputError("train.activation_checkpointing: this model does not support it. Turn it off.")
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
