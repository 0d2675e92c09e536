"""The role that trains the policy, and that gives the reference's log-probabilities."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from rlhf.algorithms.losses import policy_loss
from rlhf.algorithms.minibatches import Minibatch
from rlhf.episode import Episode, Floats
from rlhf.errors import InputError
from rlhf.learning.fused_layers import fuse_frozen_layers
from rlhf.learning.microbatches import split_by_tokens
from rlhf.learning.optimizer import Optimizer
from rlhf.models.backbone import Backbone
from rlhf.models.weights import Weights
from rlhf.recipe.schema import AlgorithmSettings, ModelSettings, TrainSettings

ROLE = "policy"


@dataclass(frozen=True)
class Update:
    loss: float
    logprobs: list[Floats]  # of each episode's actions, before this update
    sums: dict[str, float]  # the loss's statistics, summed over those actions
    grad_norm: float = 0.0


@dataclass(frozen=True)
class Summary:
    device: str
    dtype: str
    trained_parameters: int
    plain_rows_reason: str | None

    def __str__(self) -> str:
        reason = self.plain_rows_reason
        layout = f"as plain rows with no prefix sharing, because {reason}" if reason else "as a token tree"
        return f"trains {self.trained_parameters:,} weights on {self.device} in {self.dtype}, {layout}"


class Learner:
    def __init__(
        self,
        model: ModelSettings,
        algorithm: AlgorithmSettings,
        train: TrainSettings,
        temperature: float,
        seed: int,
    ) -> None:
        self._algorithm, self._temperature, self._token_budget = (
            algorithm,
            temperature,
            train.microbatch_tokens,
        )
        self.backbone = Backbone(model, seed)
        fuse_frozen_layers(self.backbone.model)
        if train.activation_checkpointing:
            self.backbone.checkpoint_activations()
        self.optimizer = Optimizer(self.backbone.trainable, train)
        # With an adapter the reference costs nothing. Full weights move, so they need a frozen copy.
        self._frozen_copy = Backbone(model) if model.lora is None and algorithm.kl_coef > 0 else None

    def summary(self) -> Summary:
        backbone = self.backbone
        trained = sum(parameter.numel() for parameter in backbone.trainable.values())
        dtype = str(backbone.model.dtype).removeprefix("torch.")
        return Summary(backbone.device.type, dtype, trained, backbone.plain_rows_reason)

    def logprobs(self, episodes: list[Episode]) -> list[Floats]:
        return self._read_logprobs(self.backbone, episodes)

    def reference_logprobs(self, episodes: list[Episode]) -> list[Floats]:
        if self.backbone.adapted is None:
            assert self._frozen_copy is not None
            return self._read_logprobs(self._frozen_copy, episodes)
        with self.backbone.adapted.disable_adapter():
            return self._read_logprobs(self.backbone, episodes)

    def update(self, minibatch: Minibatch, learning_rate: float) -> Update:
        update = self.accumulate_gradient(minibatch)
        return dataclasses.replace(update, grad_norm=self.optimizer.step(learning_rate))

    def accumulate_gradient(self, minibatch: Minibatch) -> Update:
        episodes = minibatch.episodes
        total, sums = 0.0, defaultdict[str, float](float)
        seen: dict[int, Floats] = {}
        for microbatch in self._forward(self.backbone, episodes):
            losses = {
                i: policy_loss(logprobs, episodes[i], self._algorithm) for i, logprobs in microbatch.items()
            }
            loss = torch.stack([minibatch.weights[i] * losses[i].total for i in microbatch]).sum()
            loss.backward()
            total += loss.item()
            seen |= {i: logprobs.detach().cpu().numpy() for i, logprobs in microbatch.items()}
            for episode_loss in losses.values():
                for name, values in episode_loss.per_action.items():
                    sums[name] += values.sum().item()
        return Update(total, [seen[i] for i in range(len(episodes))], dict(sums))

    @torch.no_grad()
    def _read_logprobs(self, backbone: Backbone, episodes: list[Episode]) -> list[Floats]:
        found = {
            i: values for microbatch in self._forward(backbone, episodes) for i, values in microbatch.items()
        }
        return [found[i].cpu().numpy() for i in range(len(episodes))]

    def _forward(self, backbone: Backbone, episodes: list[Episode]) -> Iterator[dict[int, Tensor]]:
        """For each micro-batch, its episodes' log-probabilities ([actions]) by their index in `episodes`."""
        for indices in split_by_tokens(episodes, self._token_budget, backbone.uses_tree):
            sequences = [s for i in indices for s in episodes[i].sequences if s.action_mask.any()]
            logprobs = backbone.logprobs(
                [sequence.token_ids for sequence in sequences],
                [np.flatnonzero(sequence.action_mask) for sequence in sequences],
                self._temperature,
            )
            yield dict(zip(indices, logprobs.split([episodes[i].action_count for i in indices]), strict=True))

    def weights(self, version: int) -> Weights:
        return Weights.of(self.backbone.trainable, version)

    def save_state(self, folder: Path) -> None:
        state = {f"{ROLE}/{key}": tensor.contiguous() for key, tensor in self.optimizer.state().items()}
        metadata = {"base_fingerprint": self.backbone.base_fingerprint}
        safetensors.torch.save_file(state, folder / f"{ROLE}.safetensors", metadata)

    def load_state(self, folder: Path) -> None:
        with safetensors.safe_open(folder / f"{ROLE}.safetensors", framework="pt") as file:
            if file.metadata()["base_fingerprint"] != self.backbone.base_fingerprint:
                raise InputError(
                    f"The weights at model.path have changed since {folder} was saved. "
                    "Restore them, or choose another output_dir."
                )
            self.optimizer.restore(lambda key: file.get_tensor(f"{ROLE}/{key}"))

    def save_model(self, folder: Path, chat_template: str | None) -> None:
        """`chat_template` replaces the model's own, so that it is used as it was trained."""
        if chat_template is not None:
            self.backbone.description.tokenizer.chat_template = chat_template
        self.backbone.save(folder)
