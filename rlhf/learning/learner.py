"""The worker that holds one backbone, and trains or reads the roles on it.

Each call serves one role from its forward pass to its optimiser step, so roles never mix.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rlhf.algorithms.objective import Example, Forward, Minibatch, Output
from rlhf.episode import Episode, Floats
from rlhf.learning.fused_layers import fuse_frozen_layers
from rlhf.learning.microbatches import split_by_tokens
from rlhf.learning.optimizer import Optimizer
from rlhf.models.backbone import Backbone
from rlhf.models.role import Role, RoleSpec
from rlhf.models.weights import Weights
from rlhf.recipe.schema import TrainSettings


@dataclass(frozen=True)
class Update:
    metrics: dict[str, tuple[float, int]]  # "OBJECTIVE/NAME": a sum, and what to divide it by
    logprobs: list[Floats]  # of the mini-batch's episodes before this update, if it read any
    grad_norm: float = 0.0


@dataclass(frozen=True)
class Summary:
    device: str
    precision: str
    held_parameters: int
    trained_parameters: int
    plain_rows_reason: str | None

    @property
    def is_exact(self) -> bool:
        """False where activations are rounded to fewer bits than fp32 has."""
        return self.precision in ("float32", "float32 on 4bit weights")

    def __str__(self) -> str:
        reason = self.plain_rows_reason
        layout = f"as plain rows with no prefix sharing, because {reason}" if reason else "as a token tree"
        return (
            f"holds {self.held_parameters:,} weights and trains {self.trained_parameters:,}, "
            f"on {self.device} in {self.precision}, {layout}"
        )


class Learner:
    def __init__(self, specs: list[RoleSpec], train: TrainSettings, temperature: float, seed: int) -> None:
        """The first role's model is the backbone."""
        self._temperature, self._token_budget = temperature, train.microbatch_tokens
        self.backbone = Backbone(specs[0].model, specs[0].predicts_tokens)
        self.roles = {spec.name: Role(self.backbone, spec, seed) for spec in specs}
        fuse_frozen_layers(self.backbone.model)
        if train.activation_checkpointing and any(spec.training for spec in specs):
            self.backbone.checkpoint_activations()
        self.optimizers = {
            spec.name: Optimizer(self.roles[spec.name].trainable, spec.training)
            for spec in specs
            if spec.training
        }

    def summary(self) -> Summary:
        backbone, roles = self.backbone, self.roles.values()
        heads = sum(role.scalar_head.numel() for role in roles if role.scalar_head is not None)
        trained = sum(weight.numel() for role in roles for weight in role.trainable.values())
        precision = str(backbone.model.dtype).removeprefix("torch.")
        precision += f" on {backbone.quantization} weights" if backbone.quantization else ""
        held = backbone.model.num_parameters() + heads
        return Summary(backbone.device.type, precision, held, trained, backbone.plain_rows_reason)

    @torch.no_grad()
    def read(self, role: str, episodes: list[Episode], output: Output) -> list[Floats]:
        found: dict[Episode, Tensor] = {}
        for forwards in self._forward(role, [(episode,) for episode in episodes], frozenset({output})):
            found |= {episode: forward.outputs[output] for episode, forward in forwards.items()}
        return [found[episode].cpu().numpy() for episode in episodes]

    @torch.no_grad()
    def measure(self, role: str, minibatch: Minibatch) -> Update:
        return self.accumulate_gradient(role, minibatch)

    def update(self, role: str, minibatch: Minibatch, learning_rate: float) -> Update:
        update = self.accumulate_gradient(role, minibatch)
        return dataclasses.replace(update, grad_norm=self.optimizers[role].step(learning_rate))

    def accumulate_gradient(self, role: str, minibatch: Minibatch) -> Update:
        totals = {f"{objective.name}/loss": 0.0 for objective in minibatch.objectives}
        statistics = defaultdict[str, list[Tensor]](list)
        logprobs: dict[Episode, Floats] = {}
        for forwards in self._forward(role, minibatch.examples, minibatch.reads):
            parts = []
            for objective in minibatch.objectives:
                for example, weight in objective.weights.items():
                    if example[0] in forwards:
                        loss = objective.loss(*(forwards[episode] for episode in example))
                        parts.append((f"{objective.name}/loss", weight * loss.total))
                        for name, values in loss.statistics.items():
                            statistics[f"{objective.name}/{name}"].append(values.detach().flatten())
            losses = torch.stack([part for _, part in parts])
            if torch.is_grad_enabled():
                losses.sum().backward()
            for (name, _), value in zip(parts, losses.tolist(), strict=True):
                totals[name] += value
            if "logprobs" in minibatch.reads:
                logprobs |= {
                    e: each.outputs["logprobs"].detach().cpu().numpy() for e, each in forwards.items()
                }
        metrics = {name: (total, 1) for name, total in totals.items()}
        metrics |= {
            name: (float(torch.cat(rows).sum()), sum(map(len, rows))) for name, rows in statistics.items()
        }
        return Update(metrics, [logprobs[episode] for episode in minibatch.episodes if logprobs])

    def _forward(
        self, role: str, examples: list[Example], reads: frozenset[Output]
    ) -> Iterator[dict[Episode, Forward]]:
        for microbatch in split_by_tokens(examples, self._token_budget, self.backbone.uses_tree):
            episodes = [episode for example in microbatch for episode in example]
            yield dict(
                zip(episodes, self.roles[role].forward(episodes, reads, self._temperature), strict=True)
            )

    def weights(self, role: str, version: int) -> Weights:
        return Weights.of(self.roles[role].body, version)

    def starting_points(self) -> dict[str, str]:
        """A fingerprint of the weights that each role had when it was loaded."""
        return {name: role.start_fingerprint for name, role in self.roles.items()}

    def save_state(self, folder: Path) -> None:
        for role, optimizer in self.optimizers.items():
            state = {f"{role}/{key}": tensor.contiguous() for key, tensor in optimizer.state().items()}
            safetensors.torch.save_file(state, folder / f"{role}.safetensors")

    def load_state(self, folder: Path) -> None:
        for role, optimizer in self.optimizers.items():
            with safetensors.safe_open(folder / f"{role}.safetensors", framework="pt") as file:
                optimizer.restore(lambda key: file.get_tensor(f"{role}/{key}"))  # noqa: B023

    def save_model(
        self, role: str, folder: Path, chat_template: str | bool, template_kwargs: dict[str, object]
    ) -> None:
        self.roles[role].save(folder, chat_template, template_kwargs)
