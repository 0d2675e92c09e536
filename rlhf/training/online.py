"""The stage that learns from its own samples: roll out, annotate, compute advantages, update."""

from dataclasses import dataclass, field

import numpy as np

from rlhf.algorithms.advantages import assign_advantages, can_be_judged
from rlhf.algorithms.kl import adapted_kl_coef
from rlhf.algorithms.minibatches import critic_objective, policy_objective, split_for_updates
from rlhf.algorithms.objective import Minibatch, Objective
from rlhf.episode import Episode
from rlhf.learning.learner import Update
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.schema import CriticSettings, TrainSettings
from rlhf.tracking.metrics import Metrics
from rlhf.training.placement import CRITIC, POLICY, REFERENCE
from rlhf.training.remote_role import RemoteRole
from rlhf.training.sampler import Sampler
from rlhf.training.stage import Batch
from rlhf.training.update_metrics import critic_metrics, drift_metrics, step_metrics, update_metrics

_SHUFFLING = 3  # a random stream apart from those of the rollouts


@dataclass
class OnlineStage:
    sampler: Sampler
    roles: dict[str, RemoteRole]
    algorithm: AlgorithmSettings
    critic: CriticSettings | None
    train: TrainSettings
    max_length: int
    seed: int
    state: dict[str, float] = field(default_factory=dict)

    async def collect(self, position: int, step: int) -> Batch:
        return await self.sampler.collect(position, step, self.algorithm)

    async def evaluate(self) -> Metrics:
        return {}

    async def learn(self, episodes: list[Episode], step: int) -> Metrics:
        algorithm = self.algorithm.model_copy(update=self.state)
        judged = [episode for episode in episodes if can_be_judged(episode, algorithm)]
        await self._annotate(judged)
        assign_advantages(judged, algorithm, self.max_length)
        random = np.random.default_rng([self.seed, _SHUFFLING, step])
        parts = split_for_updates(judged, self.train.epochs, self.train.minibatch_episodes, random)

        metrics = critic_metrics(judged)
        policy_step = step - (self.critic.warmup_steps if self.critic else 0)
        objectives = [
            [] if policy_step < 1 else [policy_objective(p, algorithm, self.max_length)] for p in parts
        ]
        if self.critic is not None and algorithm.advantage == "gae":
            of_critic = [[critic_objective(part, algorithm, self.critic)] for part in parts]
            if CRITIC in self.roles:
                updates = [await self.roles[CRITIC].update(each, step) for each in _minibatches(of_critic)]
                metrics |= update_metrics(CRITIC, updates)
            else:
                objectives = [own + joint for own, joint in zip(objectives, of_critic, strict=True)]
        metrics |= await self._update_policy(_minibatches(objectives), episodes, policy_step)
        if algorithm.kl_target is not None:
            metrics["policy/kl_coef"], self.state = (
                algorithm.kl_coef,
                {"kl_coef": adapted_kl_coef(judged, algorithm)},
            )
        return metrics | drift_metrics(episodes)

    async def _annotate(self, episodes: list[Episode]) -> None:
        if REFERENCE in self.roles:
            for episode, logprobs in zip(
                episodes, await self.roles[REFERENCE].read(episodes, "logprobs"), strict=True
            ):
                episode.reference_logprobs = logprobs
            if self.algorithm.kl_in == "reward":
                await self._fill_old_logprobs(episodes)
        if self.critic is not None:
            critic = self.roles.get(CRITIC, self.roles[POLICY])
            for episode, values in zip(episodes, await critic.read(episodes, "values"), strict=True):
                episode.values = values

    async def _update_policy(
        self, minibatches: list[Minibatch], episodes: list[Episode], step: int
    ) -> Metrics:
        # The first update's forward pass gives its episodes' old log-probabilities. The rest need one now.
        first = set(minibatches[0].episodes) if minibatches else set()
        later = [episode for batch in minibatches[1:] for episode in batch.episodes if episode not in first]
        # Even when nothing is trained, one episode is measured, so that the sampler is always checked.
        await self._fill_old_logprobs(later if later or first else episodes[:1])
        policy = self.roles[POLICY]
        updates: list[Update] = []
        for minibatch in minibatches:
            updates.append(await policy.update(minibatch, step))
            for episode, logprobs in zip(minibatch.episodes, updates[-1].logprobs, strict=True):
                if episode.old_logprobs is None:
                    episode.old_logprobs = logprobs
        return step_metrics(
            policy.learning_rate(step) if step > 0 else 0.0, minibatches, updates
        ) | update_metrics(POLICY, updates)

    async def _fill_old_logprobs(self, episodes: list[Episode]) -> None:
        lacking = [episode for episode in dict.fromkeys(episodes) if episode.old_logprobs is None]
        for episode, logprobs in zip(
            lacking, await self.roles[POLICY].read(lacking, "logprobs"), strict=True
        ):
            episode.old_logprobs = logprobs


def _minibatches(objectives: list[list[Objective | None]]) -> list[Minibatch]:
    return [Minibatch(present) for each in objectives if (present := list(filter(None, each)))]
