"""Moves a trained model's weights part of the way back to where its run began."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.methods.averaging import layer_shares, starting_logits, unevenness
from rlhf.checkpoint.checkpoints import Checkpoint, complete_checkpoints, is_checkpoint, read_checkpoint
from rlhf.checkpoint.saved_models import saved_model
from rlhf.data.scored import saved_episode
from rlhf.episode import Episode
from rlhf.errors import InputError
from rlhf.learning.microbatches import split_by_tokens
from rlhf.models.backbone import Backbone
from rlhf.models.role import Role, RoleSpec
from rlhf.planning.role_table import main_role
from rlhf.tracking.files import RunLog, json_lines

# For --adaptive, which learns each layer's share from the run's last episodes.
_LAST_STEPS = 10
_MAX_EPISODES = 256
_UPDATES = 60
_EPISODES_PER_UPDATE = 16
_LEARNING_RATE = 0.1
_MICROBATCH_TOKENS = 1024


@dataclass(frozen=True)
class Averaging:
    """A request to average a trained model's weights with those that its run began from."""

    checkpoint: Checkpoint  # any of the run's, which says where it began
    share: float
    episodes: list[Episode]  # that each layer's own share is learnt from, if any

    @classmethod
    def of(cls, source: Path, share: float, adaptive: bool) -> "Averaging":
        """`source` is a run's final/ or one of its checkpoints."""
        if is_checkpoint(source):
            checkpoint = read_checkpoint(source, verify=False)  # export verifies it when it reads the weights
            run, step = source.parents[1], checkpoint.progress.step
        elif source.name == "final" and (saved := complete_checkpoints(source.with_name("checkpoints"))):
            checkpoint = read_checkpoint(saved[-1])
            run = source.parent
            step = saved_model(str(source)).step or 0
        else:
            raise InputError(f"--average needs to know where {source} began. Name its run's folder.")
        if not main_role(checkpoint.recipe_here()).predicts_tokens:
            raise InputError(
                f"{source} scores text, and has no earlier head to go back to. Leave out --average."
            )
        return cls(checkpoint, share, best_episodes(run, step) if adaptive else [])

    def apply(self, trained: Role) -> None:
        """Moves the trained role's weights towards those that its run began with."""
        start = self.checkpoint.recipe_here().model
        settings = trained.spec.model.model_copy(update={"path": start.path, "revision": start.revision})
        blend = Blend(trained, Role(Backbone(settings), RoleSpec("start", settings, ("logprobs",)), seed=0))
        blend.apply(self.share, blend.learn_shares(self.share, self.episodes) if self.episodes else None)


def best_episodes(run: Path, step: int) -> list[Episode]:
    """The episodes of the last steps up to `step` whose reward is at least the mean, the best first."""
    files = [file for number, file in RunLog(run).episode_files().items() if number <= step]
    rows = [(row, origin) for file in files[-_LAST_STEPS:] for origin, row in json_lines(file, "sequences")]
    usable = [(row, origin) for row, origin in rows if row["reward"] is not None and row["sequences"]]
    episodes = [saved_episode(row, origin, RunLog(run).episodes)[1] for row, origin in usable]
    if not episodes:
        raise InputError(f"--adaptive learns from scored episodes, and {run} has saved none. Leave it out.")
    rewards = np.array([each.reward for each in episodes])
    order = np.argsort(-rewards, kind="stable")[:_MAX_EPISODES]
    return [episodes[index] for index in order if rewards[index] >= min(rewards.mean(), rewards.max())]


class Blend:
    """Interpolates a model's weights between its trained and its starting ones, by layer."""

    def __init__(self, trained: Role, start: Role) -> None:
        """Both hold whole fp32 weights. It writes to those of `trained`."""
        self._role = trained
        self._weights = dict(trained.backbone.model.named_parameters())
        self._trained = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._way_back = {
            name: each.detach() - self._trained[name]
            for name, each in start.backbone.model.named_parameters(remove_duplicate=False)
            if name in self._trained  # a merged adapter may have untied the head
        }
        layers = defaultdict[str, list[str]](list)
        for name in self._weights:
            if found := re.match(r".*?\.\d+\.", name):
                layers[found[0]].append(name)
        self._layers = list(layers.values())

    @torch.no_grad()
    def apply(self, share: float, of_layers: Tensor | None = None) -> None:
        """Mixes in that share of the starting weights, or within the layers the shares `of_layers`."""
        shares = [share] * len(self._layers) if of_layers is None else of_layers.tolist()
        own = {name: each for names, each in zip(self._layers, shares, strict=True) for name in names}
        for name, weight in self._weights.items():
            torch.add(self._trained[name], self._way_back[name], alpha=own.get(name, share), out=weight)

    def learn_shares(self, share: float, episodes: list[Episode]) -> Tensor:
        """Learns how the share is best spread over the layers, from the run's episodes."""
        logits = starting_logits(share, len(self._layers))
        random = np.random.default_rng(0)
        adam = torch.optim.Adam([logits], _LEARNING_RATE)
        for _ in range(_UPDATES):
            shares = layer_shares(logits, share)
            self.apply(share, shares)
            chosen = random.choice(len(episodes), min(_EPISODES_PER_UPDATE, len(episodes)), replace=False)
            adam.zero_grad()
            slopes = self.slopes([episodes[index] for index in chosen])
            (shares @ slopes + unevenness(shares, share)).backward()
            adam.step()
        return layer_shares(logits.detach(), share)

    def slopes(self, episodes: list[Episode]) -> Tensor:
        """The derivative of the cross-entropy on these episodes by each layer's share."""
        for names in self._layers:
            for name in names:
                self._weights[name].requires_grad_().grad = torch.zeros_like(self._weights[name])
        tokens = sum(each.action_count for each in episodes)
        for examples in split_by_tokens(
            list(zip(episodes)), _MICROBATCH_TOKENS, self._role.backbone.uses_tree
        ):
            forward = self._role.forward([each for (each,) in examples], frozenset({"logprobs"}), 1.0)
            (-forward.outputs["logprobs"].sum() / tokens).backward()
        return torch.tensor([sum(self._slope(name) for name in names) for names in self._layers])

    def _slope(self, name: str) -> float:
        gradient = self._weights[name].grad
        assert gradient is not None
        return float((self._way_back[name] * gradient).sum())
