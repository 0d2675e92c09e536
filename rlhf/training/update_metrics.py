"""Turns a step's updates and annotations into numbers."""

import numpy as np
import torch

from rlhf.algorithms.kl import estimate_kl
from rlhf.algorithms.objective import Minibatch
from rlhf.algorithms.returns import moments
from rlhf.episode import Episode
from rlhf.learning.learner import Update
from rlhf.tracking.metrics import Metrics

_EPISODES_AT_ONCE = 16  # enough to spare calls, and few enough to stay in the cache


def objective_metrics(updates: list[Update]) -> Metrics:
    names = sorted({name for update in updates for name in update.metrics})
    totals = {
        name: np.sum([update.metrics.get(name, (0, 0)) for update in updates], axis=0) for name in names
    }
    return {name: float(total / count) for name, (total, count) in totals.items()}


def update_metrics(role: str, updates: list[Update]) -> Metrics:
    norms = {f"{role}/grad_norm": float(np.mean([update.grad_norm for update in updates]))} if updates else {}
    return objective_metrics(updates) | norms


def step_metrics(learning_rate: float, minibatches: list[Minibatch], updates: list[Update]) -> Metrics:
    applied = sum(bool(np.isfinite(update.grad_norm)) for update in updates)
    return {
        "train/learning_rate": learning_rate,
        "train/episodes": len({episode for minibatch in minibatches for episode in minibatch.episodes}),
        "train/updates": applied,
        "train/skipped_updates": len(updates) - applied,
    }


def critic_metrics(episodes: list[Episode]) -> Metrics:
    """Of the values from before this step's updates."""
    values = [episode.values for episode in episodes if episode.values is not None]
    returns = [episode.returns for episode in episodes if episode.returns is not None]
    metrics = {"critic/value": moments(values)[0]} if values else {}
    if returns and (variance := moments(returns)[1]) > 0:
        errors = list(map(np.subtract, returns, values))
        metrics["critic/explained_variance"] = 1 - moments(errors)[1] / variance
    return metrics


def drift_metrics(episodes: list[Episode], version: int) -> Metrics:
    """How far the learner's policy, before this step's updates, is from the sampler and the reference."""
    measured = [(episode, episode.old_logprobs) for episode in episodes if episode.old_logprobs is not None]
    if not measured:
        return {}
    gap = sum(float(np.abs(old - episode.sampler_logprobs).sum()) for episode, old in measured)
    is_current = all(episode.sampler_versions.min() == version for episode, _ in measured)
    name = "policy/logprob_gap" if is_current else "policy/stale_gap"
    metrics = {name: gap / sum(len(old) for _, old in measured)}
    pairs = [(old, e.reference_logprobs) for e, old in measured if e.reference_logprobs is not None]
    if pairs:
        kl = np.zeros(2)
        for start in range(0, len(pairs), _EPISODES_AT_ONCE):
            sides = zip(*pairs[start : start + _EPISODES_AT_ONCE], strict=True)
            old, reference = (torch.from_numpy(np.concatenate(side)) for side in sides)
            kl += [float(estimate_kl(old, reference, each).sum()) for each in ("k3", "k1")]
        metrics["policy/kl"] = float(kl[0]) / sum(len(old) for old, _ in pairs)
        metrics["policy/episode_kl"] = float(kl[1]) / len(pairs)
    return metrics
