"""The stage that learns from its own samples: roll out, replay, annotate, compute advantages, update."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from rlhf.algorithms.advantages import assign_advantages, can_be_judged
from rlhf.algorithms.buffer import ReplayBuffer
from rlhf.algorithms.covariance import clip_by_covariance
from rlhf.algorithms.filters import with_enough_advantage
from rlhf.algorithms.kl import adapted_kl_coef
from rlhf.algorithms.minibatches import (
    critic_objective,
    policy_objective,
    replay_objective,
    split_for_updates,
)
from rlhf.algorithms.objective import Minibatch, Objective
from rlhf.algorithms.replay import RULES
from rlhf.algorithms.schedules import at_step
from rlhf.algorithms.shaping import shaped_score
from rlhf.episode import Episode, Tokens
from rlhf.errors import first_error
from rlhf.learning.learner import Update
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.models import CriticSettings
from rlhf.recipe.train import TrainSettings
from rlhf.tracking.metrics import Metrics
from rlhf.training.placement import CRITIC, POLICY, REFERENCE
from rlhf.training.remote_role import RemoteRole
from rlhf.training.replay_files import read_replay, write_replay
from rlhf.training.rollouts import opening
from rlhf.training.stage import Batch
from rlhf.training.stream import Stream
from rlhf.training.update_metrics import critic_metrics, drift_metrics, step_metrics, update_metrics

_SHUFFLING = 3  # a random stream apart from those of the rollouts


@dataclass
class OnlineStage:
    stream: Stream
    roles: dict[str, RemoteRole]
    algorithm: AlgorithmSettings
    critic: CriticSettings | None
    train: TrainSettings
    max_length: int
    seed: int
    state: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.replay = RULES[self.algorithm.replay](ReplayBuffer(self.algorithm))
        self._recent_text: Tokens | None = None

    async def collect(self, step: int) -> Batch:
        with first_error():
            async with asyncio.TaskGroup() as tasks:
                probing = tasks.create_task(self._probe(step))
                batch = await self.stream.collect(step)
        if self.stream.window.staleness:
            self._recent_text = next((opening(e) for e in batch.kept if e.action_count), self._recent_text)
        return replace(batch, metrics=batch.metrics | probing.result())

    async def close(self) -> None:
        await self.stream.close()

    async def evaluate(self) -> Metrics:
        return {}

    def save(self, folder: Path) -> None:
        self.stream.curriculum.save(folder)
        if self.algorithm.replay:
            write_replay(self.replay, folder)

    def load(self, folder: Path) -> None:
        self.stream.curriculum.load(folder)
        if self.algorithm.replay:
            read_replay(self.replay, folder)

    async def learn(self, episodes: list[Episode], step: int) -> Metrics:
        algorithm = at_step(self.algorithm, step).model_copy(update=self.state)
        random = np.random.default_rng([self.seed, _SHUFFLING, step])
        judged, imitated = await self._judge(episodes, algorithm, step, random)
        trained = with_enough_advantage(judged, algorithm.min_advantage)
        parts = split_for_updates(trained, self.train.epochs, self.train.minibatch_episodes, random)

        metrics = critic_metrics(judged)
        policy_step = step - (self.critic.warmup_steps if self.critic else 0)
        objectives = [
            [] if policy_step < 1 else [policy_objective(p, algorithm, self.max_length)] for p in parts
        ]
        if imitated:
            first = objectives[0] if objectives else []
            objectives[:1] = [[*first, replay_objective(imitated, algorithm, self.max_length)]]
        if self.critic is not None and algorithm.advantage == "gae":
            of_critic = [[critic_objective(part, algorithm, self.critic)] for part in parts]
            if CRITIC in self.roles:
                updates = [await self.roles[CRITIC].update(each, step) for each in _minibatches(of_critic)]
                metrics |= update_metrics(CRITIC, updates)
            else:
                objectives = [own + joint for own, joint in zip(objectives, of_critic, strict=True)]
        metrics |= await self._update_policy(_minibatches(objectives), episodes, policy_step)
        if algorithm.kl_target is not None:
            measured = [each for each in episodes if each.reference_logprobs is not None]
            metrics["policy/kl_coef"] = algorithm.kl_coef
            self.state = {"kl_coef": adapted_kl_coef(measured, algorithm)}
        if algorithm.replay:
            metrics["replay/episodes"] = len({*judged, *imitated} - {*episodes})
            metrics["replay/tokens"] = sum(entry.tokens for entry in self.replay.buffer.entries)
        return metrics | drift_metrics(episodes, version=step - 1)

    async def _probe(self, step: int) -> Metrics:
        """A stale batch may have no token from the present weights, and so cannot show that they arrived."""
        if self._recent_text is None:
            return {}
        temperature = self.stream.curriculum.workload.sampling.temperature
        probe = await self.stream.rollouts.probe(self._recent_text, temperature, step)
        return {"policy/logprob_gap": await self.roles[POLICY].gap(probe)}

    async def _judge(
        self, episodes: list[Episode], algorithm: AlgorithmSettings, step: int, random: np.random.Generator
    ) -> tuple[list[Episode], list[Episode]]:
        """Gives advantages to the step's batch, and to any episodes that are replayed beside it."""
        self.replay.buffer.expire(step)
        fresh = [episode for episode in episodes if can_be_judged(episode, algorithm)]
        judged = self.replay.before_advantages(fresh, step, random)
        await self._annotate(judged)
        assign_advantages(judged, algorithm, self.max_length)
        score = partial(shaped_score, settings=algorithm, max_length=self.max_length)
        imitated = self.replay.after_advantages(judged, score, step, random)
        if algorithm.covariance_clip:
            clip_by_covariance(judged, [np.array(e.old_logprobs) for e in judged], algorithm, random)
            clip_by_covariance(
                imitated, await self.roles[POLICY].read(imitated, "logprobs"), algorithm, random
            )
        return judged, imitated

    async def _annotate(self, episodes: list[Episode]) -> None:
        if REFERENCE in self.roles:
            for episode, logprobs in zip(
                episodes, await self.roles[REFERENCE].read(episodes, "logprobs"), strict=True
            ):
                episode.reference_logprobs = logprobs
        if self.algorithm.needs_old_logprobs_early:
            await self._fill_old_logprobs(episodes)
        if self.critic is not None:
            critic = self.roles.get(CRITIC, self.roles[POLICY])
            for episode, values in zip(episodes, await critic.read(episodes, "values"), strict=True):
                episode.values = values

    async def _update_policy(self, minibatches: list[Minibatch], fresh: list[Episode], step: int) -> Metrics:
        # The first update's forward pass gives its episodes' old log-probabilities. The rest need one now.
        first = set(minibatches[0].episodes) if minibatches else set()
        later = [episode for batch in minibatches[1:] for episode in batch.episodes if episode not in first]
        # Even when no fresh episode is trained, one is measured, so that the sampler is always checked.
        if not {*first, *later} & {*fresh}:
            later += [episode for episode in fresh if episode.action_count][:1]
        await self._fill_old_logprobs(later)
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
