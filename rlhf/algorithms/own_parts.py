"""Calls the parts that a recipe names, and checks what they return."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from rlhf.algorithms.objective import Replies, Segments
from rlhf.algorithms.replay import RULES, Replay
from rlhf.algorithms.shaping import Score, Scores, with_dense_rewards
from rlhf.episode import Episode
from rlhf.errors import InputError
from rlhf.given import Given
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.torch_state import with_state
from rlhf.user_code import ending_forks, explain, file_of, load_named


def load_part(reference: str) -> Callable[..., Any]:
    """What a recipe names as FILE.py:NAME, or was given from Python."""
    return reference.value if isinstance(reference, Given) else _import(reference)


@cache  # so that editing the file does not change a run that is under way
def _import(reference: str) -> Callable[..., Any]:
    return load_named(reference, "algorithm")


def load_own_parts(settings: AlgorithmSettings) -> None:
    """Imports the user's estimator, loss and replay rule afresh, so that a fault shows before the run."""
    _import.cache_clear()
    for reference in settings.own_parts:
        load_part(reference)
    replay_rule(settings)


def own_estimator(episodes: list[Episode], score: Score, settings: AlgorithmSettings) -> list[Scores | None]:
    """Calls the user's advantage estimator, and checks the shape of its result."""
    with _running_part(settings.advantage):
        found = list(load_part(settings.advantage)(episodes, with_dense_rewards(score, settings), settings))
        if len(found) != len(episodes):
            raise ValueError(f"it returned {len(found)} advantages for {len(episodes)} episodes")
        return [None if row is None else per_action(row, e) for e, row in zip(episodes, found, strict=True)]


def per_action(advantage: Any, episode: Episode) -> Scores:
    """A user's advantage as one finite number for each action."""
    row, count = np.asarray(advantage, float), episode.action_count
    if row.shape not in ((), (count,)) or not np.isfinite(row).all():
        raise ValueError(f"an advantage should be a finite number or {count} of them, not {advantage!r:.60}")
    return np.full(count, row)


def own_loss(
    new: Tensor, old: Tensor, advantages: Tensor, episodes: Segments, settings: AlgorithmSettings
) -> tuple[Tensor, Tensor]:
    """Calls the user's policy loss on one episode at a time, and checks its result."""
    found, lengths = [], episodes.lengths.tolist()
    with _running_part(settings.loss):
        # Copies, since views of one tensor would share the version by which autograd sees a change in place.
        copies = (torch.ops.aten.split_with_sizes_copy(each, lengths) for each in (new, old, advantages))
        for own in zip(*copies, strict=True):
            losses = load_part(settings.loss)(*own, settings)
            if not isinstance(losses, Tensor) or losses.shape != own[0].shape:
                raise ValueError(f"it should return a tensor with a loss for each action, not {losses!r:.60}")
            if new.requires_grad and not losses.requires_grad:
                raise ValueError("its result has no gradient")
            found.append(losses)
    return torch.cat(found), torch.zeros_like(new, dtype=torch.bool)


def own_pair_loss(chosen: Replies, rejected: Replies, settings: AlgorithmSettings) -> Tensor:
    """Calls the user's preference loss on the pairs of one pass, and checks its result."""
    with _running_part(settings.loss):
        losses = load_part(settings.loss)(chosen, rejected, settings)
        if not isinstance(losses, Tensor) or losses.shape != chosen.logprobs.shape:
            raise ValueError(f"it should return a tensor with a loss for each pair, not {losses!r:.60}")
        if chosen.logprobs.requires_grad and not losses.requires_grad:
            raise ValueError("its result has no gradient")
    return losses


def replay_rule(settings: AlgorithmSettings) -> type[Replay]:
    """The class of the recipe's replay rule, built in or the user's own."""
    if settings.replay in RULES:
        return RULES[settings.replay]
    rule: Any = load_part(reference := str(settings.replay))
    if not (isinstance(rule, type) and issubclass(rule, Replay)):
        raise InputError(f"algorithm.replay: {reference} is no subclass of rlhf.Replay. Make it one.")
    return type(rule.__name__, (_Checked, rule), {"reference": reference})


class _Checked(Replay):
    """A mixin that checks what the hooks of a user's replay rule return."""

    reference: str

    def before_advantages(self, fresh: list[Episode], step: int, random: Generator) -> list[Episode]:
        with _running_part(self.reference):
            return _scored(super().before_advantages(fresh, step, random))

    def after_advantages(
        self, fresh: list[Episode], score: Score, step: int, random: Generator
    ) -> list[Episode]:
        with _running_part(self.reference):
            extra = _scored(super().after_advantages(fresh, score, step, random))
            if {*extra} & {*fresh}:
                raise ValueError(
                    "after_advantages should return copies, as draw() gives, and no fresh episode"
                )
            for episode in extra:
                episode.advantages = per_action(episode.advantages, episode).astype(np.float32)
            return extra


def _scored(episodes: Any) -> list[Episode]:
    if not isinstance(episodes, list) or not all(
        isinstance(e, Episode) and e.reward is not None for e in episodes
    ):
        raise ValueError(f"a replay rule should return a list of scored episodes, not {episodes!r:.60}")
    return episodes


@contextmanager
def _running_part(reference: str) -> Iterator[None]:
    """Keeps a user's forks and torch settings apart from training, and reports its failure."""
    with reporting_failure(reference), ending_forks(), with_state({}):
        yield


@contextmanager
def reporting_failure(reference: str, calls_workers: bool = False) -> Iterator[None]:
    """Turns an exception in a user's code into an InputError that names the code.

    A lack of memory is not the user's mistake. Nor are our own errors, if the code calls the run's workers.
    """
    try:
        yield
    except Exception as error:
        is_out_of_memory = isinstance(error, MemoryError) or "MemoryError" in type(error).__name__
        if is_out_of_memory or (calls_workers and type(error).__module__.startswith("rlhf.")):
            raise
        raise InputError(f"{reference} failed: {explain(error, file_of(reference))}. Fix it.") from error
