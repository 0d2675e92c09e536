"""The controller's side of learning: annotate, compute advantages, update."""

from dataclasses import dataclass

import numpy as np
import torch

from rlhf.algorithms.advantages import assign_advantages
from rlhf.algorithms.kl import estimate_kl
from rlhf.algorithms.minibatches import Minibatch, split_for_updates, weigh
from rlhf.algorithms.schedules import learning_rate
from rlhf.cluster.group import WorkerGroup
from rlhf.episode import Episode
from rlhf.learning.learner import Learner, Update
from rlhf.recipe.schema import AlgorithmSettings, TrainSettings
from rlhf.tracking.metrics import Metrics

_SHUFFLING = 3  # a random stream apart from those of the rollouts


@dataclass(frozen=True)
class Updates:
    learner: WorkerGroup[Learner]
    algorithm: AlgorithmSettings
    train: TrainSettings
    max_length: int
    seed: int

    async def learn(self, episodes: list[Episode], step: int) -> Metrics:
        scored = [episode for episode in episodes if episode.reward is not None and episode.action_count]
        await self._annotate(scored)
        assign_advantages(scored, self.algorithm)
        random = np.random.default_rng([self.seed, _SHUFFLING, step])
        parts = split_for_updates(scored, self.train.epochs, self.train.minibatch_episodes, random)
        minibatches = [batch for part in parts if (batch := weigh(part, self.algorithm, self.max_length))]

        # The first update's forward pass gives its episodes' old log-probabilities. The rest need one now.
        first = set(minibatches[0].episodes) if minibatches else set()
        later = [episode for batch in minibatches[1:] for episode in batch.episodes if episode not in first]
        # Even when nothing is trained, one episode is measured, so that the sampler is always checked.
        await self._fill_old_logprobs(later if later or first else episodes[:1])

        rate, updates = learning_rate(step, self.train), []
        for minibatch in minibatches:
            updates.append(await self.learner.call(Learner.update, minibatch, rate))
            for episode, logprobs in zip(minibatch.episodes, updates[-1].logprobs, strict=True):
                if episode.old_logprobs is None:
                    episode.old_logprobs = logprobs
        return (
            {"train/learning_rate": rate} | _update_metrics(minibatches, updates) | _drift_metrics(episodes)
        )

    async def _annotate(self, episodes: list[Episode]) -> None:
        if self.algorithm.kl_coef == 0 or not episodes:
            return
        references = await self.learner.call(Learner.reference_logprobs, episodes)
        for episode, logprobs in zip(episodes, references, strict=True):
            episode.reference_logprobs = logprobs
        if self.algorithm.kl_in == "reward":
            await self._fill_old_logprobs(episodes)

    async def _fill_old_logprobs(self, episodes: list[Episode]) -> None:
        if lacking := [episode for episode in dict.fromkeys(episodes) if episode.old_logprobs is None]:
            for episode, logprobs in zip(
                lacking, await self.learner.call(Learner.logprobs, lacking), strict=True
            ):
                episode.old_logprobs = logprobs


def _update_metrics(minibatches: list[Minibatch], updates: list[Update]) -> Metrics:
    applied = sum(bool(np.isfinite(update.grad_norm)) for update in updates)
    metrics: Metrics = {
        "train/episodes": len({episode for minibatch in minibatches for episode in minibatch.episodes}),
        "train/updates": applied,
        "train/skipped_updates": len(updates) - applied,
    }
    if updates:
        metrics["policy/loss"] = float(np.mean([update.loss for update in updates]))
        metrics["policy/grad_norm"] = float(np.mean([update.grad_norm for update in updates]))
    actions = sum(len(logprobs) for update in updates for logprobs in update.logprobs)
    for name in sorted({name for update in updates for name in update.sums}):
        metrics[f"policy/{name}"] = sum(update.sums.get(name, 0.0) for update in updates) / actions
    return metrics


def _drift_metrics(episodes: list[Episode]) -> Metrics:
    """How far the learner's policy, before this step's updates, is from the sampler and the reference."""
    measured = [(episode, episode.old_logprobs) for episode in episodes if episode.old_logprobs is not None]
    gaps = np.concatenate([np.abs(old - episode.sampler_logprobs) for episode, old in measured])
    metrics = {"policy/logprob_gap": float(gaps.mean())}
    divergences = [
        estimate_kl(torch.tensor(old), torch.tensor(episode.reference_logprobs), "k3")
        for episode, old in measured
        if episode.reference_logprobs is not None
    ]
    return metrics | ({"policy/kl": float(torch.cat(divergences).mean())} if divergences else {})
