"""A stock causal language model with its adapter, as generators and learners both use it."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.logging import disable_progress_bar

from rlhf.episode import Tokens
from rlhf.errors import InputError, describe
from rlhf.models.adapters import add_adapter
from rlhf.models.decoder import row_states, tree_states
from rlhf.models.description import ModelDescription, describe_model, source_options
from rlhf.models.head import LanguageHead
from rlhf.models.tree import Indices
from rlhf.models.verification import choose_attention
from rlhf.models.weights import fingerprint
from rlhf.recipe.schema import ModelSettings


class Backbone:
    """The model stays in eval mode throughout, which turns off every kind of dropout."""

    def __init__(self, settings: ModelSettings, seed: int = 0) -> None:
        self.description = describe_model(settings)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model = _load_weights(settings, self.description, self.device)
        self.base_fingerprint = fingerprint(self.model)
        # None where the token tree is exact; otherwise why this model runs as plain rows.
        self.plain_rows_reason = choose_attention(self.model, self._make_head())
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.adapted = add_adapter(self.model, settings.lora) if settings.lora else None
        if self.adapted is not None:
            self.adapted.active_peft_config.revision = settings.revision
        self.model.eval()
        self.head = self._make_head()
        self.trainable: dict[str, nn.Parameter] = {
            name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad
        }

    def _make_head(self) -> LanguageHead:
        config = self.model.config.get_text_config()
        return LanguageHead(self.model.get_output_embeddings(), config, self.description.vocabulary_size)

    @property
    def uses_tree(self) -> bool:
        return self.plain_rows_reason is None

    def logprobs(self, sequences: list[Tokens], positions: list[Indices], temperature: float) -> Tensor:
        """The log-probability of each sequence's tokens at its `positions`, all in one vector."""
        # Neither the last target nor anything after it predicts a token, so they are not computed.
        inputs = [tokens[: where[-1]] for tokens, where in zip(sequences, positions, strict=True)]
        run = tree_states if self.uses_tree else row_states
        states = run(self.model, inputs, [where - 1 for where in positions])
        targets = np.concatenate([tokens[where] for tokens, where in zip(sequences, positions, strict=True)])
        # Samples that begin alike ask for the same token after the same prefix.
        (rows, targets), repeats = np.unique([states.rows, targets], axis=1, return_inverse=True)
        logprobs = self.head.logprobs(
            states.select(rows), torch.tensor(targets, device=self.device), temperature
        )
        return logprobs.index_select(0, torch.tensor(repeats.ravel(), device=self.device))

    def checkpoint_activations(self) -> None:
        """The stock switch works only in training mode, where dropout is on."""
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        if not layers:
            raise InputError("train.activation_checkpointing: this model does not support it. Turn it off.")
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def save(self, folder: Path) -> None:
        """The adapter or the whole model, with the tokenizer, as stock peft and transformers load them."""
        if self.adapted is not None:
            self.adapted.save_pretrained(str(folder), save_embedding_layers=False)
        else:
            self.model.save_pretrained(folder)
        self.description.tokenizer.save_pretrained(folder)


def _load_weights(
    settings: ModelSettings, description: ModelDescription, device: torch.device
) -> PreTrainedModel:
    disable_progress_bar()
    automatic = torch.float32 if device.type == "cpu" else torch.bfloat16
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            settings.path,
            config=description.config,
            dtype=automatic if settings.dtype == "auto" else getattr(torch, settings.dtype),
            attn_implementation="eager",
            device_map=device,
            output_loading_info=True,
            **source_options(settings),
        )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub client and each file format have errors of their own
        cause = describe(error).splitlines()[0]
        raise InputError(f"model.path: cannot load the weights of '{settings.path}'. {cause}") from None
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.path: '{settings.path}' lacks {len(missing)} weights of a language model, such as "
            f"{missing[0]}, which would start out random. Name a causal language model."
        )
    return model
