"""The stage that learns from its own samples: roll out, replay, annotate, compute advantages, update."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from rlhf.algorithms.advantages import assign_advantages, can_be_estimated
from rlhf.algorithms.buffer import ReplayBuffer
from rlhf.algorithms.critics import critic_objective
from rlhf.algorithms.filters import with_enough_advantage
from rlhf.algorithms.kl import adapted_kl_coef
from rlhf.algorithms.methods.base import Method, Step, Updates
from rlhf.algorithms.minibatches import policy_objective, replay_objective, split_for_updates
from rlhf.algorithms.objective import Objective
from rlhf.algorithms.own_parts import replay_rule
from rlhf.algorithms.schedules import at_step
from rlhf.algorithms.shaping import shaped_score
from rlhf.checkpoint.method_files import load_methods, save_methods
from rlhf.checkpoint.replay_files import read_replay, write_replay
from rlhf.episode import Context, Episode
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.models import CriticSettings
from rlhf.recipe.requirements import CRITIC, POLICY, REFERENCE
from rlhf.recipe.train import TrainSettings
from rlhf.tracking.metrics import Metrics
from rlhf.training.gap_probe import GapProbe
from rlhf.training.remote_role import RemoteRole
from rlhf.training.rollouts import opening
from rlhf.training.stage import Batch
from rlhf.training.stream import Stream
from rlhf.training.updates import (
    critic_metrics,
    drift_metrics,
    fill_old_logprobs,
    move_reference,
    update_critic,
    update_policy,
)

_SHUFFLING = 3  # a random stream apart from those of the rollouts


@dataclass
class OnlineStage:
    """The stage that trains on the policy's own rollouts, as GRPO and PPO do."""

    stream: Stream
    roles: dict[str, RemoteRole]
    algorithm: AlgorithmSettings
    critic: CriticSettings | None
    train: TrainSettings
    max_length: int
    seed: int
    methods: list[Method] = field(default_factory=list)
    state: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.replay = replay_rule(self.algorithm)(ReplayBuffer(self.algorithm))
        self._recent_text: Context | None = None
        self._probe: GapProbe | None = None

    async def collect(self, step: int) -> Batch:
        if self._recent_text is not None:
            self._probe = await GapProbe.start(self.stream, self.roles[POLICY], self._recent_text, step)
        batch = await self.stream.collect(step)
        if self.stream.window.staleness:
            self._recent_text = next((opening(e) for e in batch.kept if e.action_count), self._recent_text)
        return batch

    async def close(self) -> None:
        if self._probe is not None:
            await self._probe.cancel()
        await self.stream.close()

    async def evaluate(self) -> Metrics:
        return {}

    def save(self, folder: Path) -> None:
        self.stream.curriculum.save(folder)
        if self.algorithm.replay:
            write_replay(self.replay, folder)
        save_methods(self.methods, folder)

    def load(self, folder: Path, changed: Collection[str]) -> None:
        self.stream.curriculum.load(folder)
        # A stored episode has its reward, and log-probabilities at the temperature of its time.
        outdated = any(each.startswith(("rewards.", "agent", "rollout.temperature")) for each in changed)
        if self.algorithm.replay and not outdated and "algorithm.replay" not in changed:
            read_replay(self.replay, folder)
        load_methods([each for each in self.methods if each.is_part_of_model or not outdated], folder)

    async def learn(self, episodes: list[Episode], step: int, unfiltered: Sequence[Episode] = ()) -> Metrics:
        algorithm = at_step(self.algorithm, step).model_copy(update=self.state)
        now = Step(step, algorithm, np.random.default_rng([self.seed, _SHUFFLING, step]), self.replay.buffer)
        for method in self.methods:
            await method.learn_from([each for each in unfiltered or episodes if each.reward is not None], now)
        batch, replayed = await self._compute_advantages(episodes, now)
        trained = with_enough_advantage(batch, algorithm.min_advantage)
        parts = split_for_updates(trained, self.train.epochs, self.train.minibatch_episodes, now.random)
        now.minibatches.extend(parts)
        now.metrics.update(critic_metrics(batch))

        of_critic = await self._critic_updates(parts, now)
        if CRITIC in self.roles:
            now.metrics.update(await update_critic(self.roles[CRITIC], of_critic, step))
        policy_step = step - (self.critic.warmup_steps if self.critic else 0)
        of_policy = await self._policy_updates(parts, replayed, now) if policy_step > 0 else []
        if of_critic and CRITIC not in self.roles:
            of_policy = [own + joint for own, joint in zip(of_policy, of_critic, strict=True)]
        now.metrics.update(
            await update_policy(self.roles[POLICY], of_policy, episodes, self.methods, now, policy_step)
        )

        now.metrics.update(await move_reference(self.roles))
        if algorithm.kl_target is not None:
            now.metrics["policy/kl_coef"] = algorithm.kl_coef
            self.state = {"kl_coef": adapted_kl_coef(episodes, algorithm)}
        if algorithm.replay:
            now.metrics["replay/episodes"] = len({*batch, *replayed} - {*episodes})
            now.metrics["replay/tokens"] = sum(entry.tokens for entry in self.replay.buffer.entries)
        now.metrics.update(await self._probe.metrics() if self._probe else {})
        now.metrics.update(drift_metrics(episodes, version=step - 1))
        for method in self.methods:
            method.after_step(now)
        return now.metrics

    async def _compute_advantages(
        self, episodes: list[Episode], step: Step
    ) -> tuple[list[Episode], list[Episode]]:
        """Gives advantages to the step's batch, and to any episodes that are replayed beside it."""
        algorithm, random = step.settings, step.random
        self.replay.buffer.expire(step.number)
        fresh = [episode for episode in episodes if can_be_estimated(episode, algorithm)]
        for method in self.methods:
            method.before_advantages(fresh, step)
        batch = self.replay.before_advantages(fresh, step.number, random)
        await self._annotate(batch)
        assign_advantages(batch, algorithm, self.max_length)
        score = partial(shaped_score, settings=algorithm, max_length=self.max_length)
        replayed = self.replay.after_advantages(batch, score, step.number, random)
        if algorithm.needs_old_logprobs_early:
            await fill_old_logprobs(self.roles[POLICY], replayed)
        for method in self.methods:
            await method.after_advantages(batch, replayed, step)
        return batch, replayed

    async def _annotate(self, episodes: list[Episode]) -> None:
        if self.algorithm.kl_coef > 0:
            reference = self.roles[REFERENCE]  # a reward model on its weights has read most episodes already
            lacking = [e for e in episodes if e.reference_logprobs is None or reference.spec.decay < 1]
            await reference.annotate(lacking, "logprobs", "reference_logprobs")
        if self.algorithm.needs_old_logprobs_early:
            await fill_old_logprobs(self.roles[POLICY], episodes)
        if self.critic is not None:
            await self.roles.get(CRITIC, self.roles[POLICY]).annotate(episodes, "values", "values")

    async def _critic_updates(self, parts: list[list[Episode]], step: Step) -> Updates:
        if self.critic is None or not self.algorithm.trains_critic:
            return []
        planned = [_present(critic_objective(part, step.settings, self.critic)) for part in parts]
        for method in self.methods:
            planned = await method.critic_updates(planned, step)
        return planned

    async def _policy_updates(
        self, parts: list[list[Episode]], replayed: list[Episode], step: Step
    ) -> Updates:
        planned = [_present(policy_objective(part, step.settings, self.max_length)) for part in parts]
        if replayed:
            planned = planned or [[]]
            planned[0] += _present(replay_objective(replayed, step.settings, self.max_length))
        for method in self.methods:
            planned = await method.policy_updates(planned, step)
        return planned


def _present(objective: Objective | None) -> list[Objective]:
    return [] if objective is None else [objective]
