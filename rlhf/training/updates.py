"""Runs a step's optimiser updates, and turns their results into metrics."""

from dataclasses import replace

import numpy as np
import torch

from rlhf.algorithms.kl import estimate_kl
from rlhf.algorithms.methods.base import Method, Step, Updates
from rlhf.algorithms.objective import Minibatch
from rlhf.algorithms.returns import moments
from rlhf.episode import Episode
from rlhf.learning.learner import Update
from rlhf.recipe.requirements import CRITIC, POLICY, REFERENCE
from rlhf.tracking.metrics import Metrics
from rlhf.training.remote_role import RemoteRole

_EPISODES_AT_ONCE = 16  # enough to spare calls, and few enough to stay in the cache


async def update_critic(critic: RemoteRole, planned: Updates, step: int) -> Metrics:
    """Makes the critic's planned updates."""
    return update_metrics(CRITIC, [await critic.update(Minibatch(each), step) for each in planned if each])


async def update_policy(
    policy: RemoteRole, planned: Updates, fresh: list[Episode], methods: list[Method], step: Step, number: int
) -> Metrics:
    """Makes the policy's planned updates. `number` counts the steps since the critic warmed up."""
    minibatches = [Minibatch(each) for each in planned if each]
    updates: list[Update] = []
    # The first update's forward pass gives its episodes' old log-probabilities. The rest need one now.
    first = set(minibatches[0].episodes) if minibatches else set()
    later = [episode for batch in minibatches[1:] for episode in batch.episodes if episode not in first]
    # Even when no fresh episode is trained, one is measured, so that the sampler is always checked.
    if not {*first, *later} & {*fresh}:
        later += [episode for episode in fresh if episode.action_count][:1]
    await fill_old_logprobs(policy, later)
    for own in minibatches:
        whole = await _with_extras(own, methods, step)
        updates.append(await policy.update(whole, number))
        for episode, logprobs in zip(whole.episodes, updates[-1].logprobs, strict=True):
            if episode in first and episode.old_logprobs is None:
                episode.old_logprobs = logprobs
    rate = policy.learning_rate(number) if number > 0 else 0.0
    return step_metrics(rate, minibatches, updates) | update_metrics(POLICY, updates)


async def move_reference(roles: dict[str, RemoteRole]) -> Metrics:
    """Moves the reference towards the policy after a step's updates, if it is a moving average."""
    if REFERENCE not in roles or roles[REFERENCE].spec.decay == 1:
        return {}
    return {"reference/discarded_norm": await roles[REFERENCE].follow(roles[POLICY])}


async def fill_old_logprobs(policy: RemoteRole, episodes: list[Episode]) -> None:
    """Gives the policy's present log-probabilities to the episodes that have no old ones yet."""
    lacking = [episode for episode in dict.fromkeys(episodes) if episode.old_logprobs is None]
    await policy.annotate(lacking, "logprobs", "old_logprobs")


async def _with_extras(minibatch: Minibatch, methods: list[Method], step: Step) -> Minibatch:
    objectives = list(minibatch.objectives)
    for method in methods:
        for each in await method.extra_objectives(step):
            factor = step.loss_weights.get(each.name, 1.0)
            objectives.append(replace(each, weights={k: factor * w for k, w in each.weights.items()}))
    return Minibatch(objectives)


def objective_metrics(updates: list[Update]) -> Metrics:
    """The mean of each metric that the losses reported."""
    names = sorted({name for update in updates for name in update.metrics})
    totals = {name: np.sum([each.metrics.get(name, (0, 0)) for each in updates], axis=0) for name in names}
    return {name: float(total / count) for name, (total, count) in totals.items()}


def update_metrics(role: str, updates: list[Update]) -> Metrics:
    """The losses' metrics, and the role's mean gradient norm."""
    norms = {f"{role}/grad_norm": float(np.mean([update.grad_norm for update in updates]))} if updates else {}
    return objective_metrics(updates) | norms


def step_metrics(learning_rate: float, minibatches: list[Minibatch], updates: list[Update]) -> Metrics:
    """The step's learning rate, and its counts of episodes and updates."""
    applied = sum(bool(np.isfinite(update.grad_norm)) for update in updates)
    return {
        "train/learning_rate": learning_rate,
        "train/episodes": len({episode for minibatch in minibatches for episode in minibatch.episodes}),
        "train/updates": applied,
        "train/skipped_updates": len(updates) - applied,
    }


def critic_metrics(episodes: list[Episode]) -> Metrics:
    """The critic's mean value and explained variance, from before this step's updates."""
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
