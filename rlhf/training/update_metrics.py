"""Turns a step's updates and annotations into numbers."""

import numpy as np
import torch

from rlhf.algorithms.kl import estimate_kl
from rlhf.algorithms.objective import Minibatch
from rlhf.episode import Episode
from rlhf.learning.learner import Update
from rlhf.tracking.metrics import Metrics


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
    metrics = {"critic/value": float(np.concatenate(values).mean())} if values else {}
    if returns and (variance := np.concatenate(returns).var()) > 0:
        errors = np.concatenate(returns) - np.concatenate(values)
        metrics["critic/explained_variance"] = float(1 - errors.var() / variance)
    return metrics


def drift_metrics(episodes: list[Episode], version: int) -> Metrics:
    """How far the learner's policy, before this step's updates, is from the sampler and the reference."""
    measured = [(episode, episode.old_logprobs) for episode in episodes if episode.old_logprobs is not None]
    if not measured:
        return {}
    gaps = np.concatenate([np.abs(old - episode.sampler_logprobs) for episode, old in measured])
    is_current = all(episode.sampler_versions.min() == version for episode, _ in measured)
    metrics = {"policy/logprob_gap" if is_current else "policy/stale_gap": float(gaps.mean())}
    pairs = [
        (torch.tensor(old), torch.tensor(episode.reference_logprobs))
        for episode, old in measured
        if episode.reference_logprobs is not None
    ]
    if pairs:
        metrics["policy/kl"] = float(torch.cat([estimate_kl(*pair, "k3") for pair in pairs]).mean())
        metrics["policy/episode_kl"] = float(np.mean([estimate_kl(*pair, "k1").sum() for pair in pairs]))
    return metrics
