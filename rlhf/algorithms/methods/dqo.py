"""DQO (arXiv 2410.09302): offline soft Q-learning, where Q is the critic's V plus the policy's log-ratio."""

from functools import partial

import numpy as np

from rlhf.algorithms.kl import MAX_LOG_RATIO
from rlhf.algorithms.methods.base import OfflineMethod
from rlhf.algorithms.objective import Example, Forward, Loss, Objective
from rlhf.algorithms.returns import discounted
from rlhf.algorithms.shaping import token_rewards
from rlhf.episode import Episode, Floats
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.requirements import CRITIC, POLICY

_WEIGHT_BOUNDS = 0.1, 10.0


def set_targets(episode: Episode, logprobs: Floats, values: Floats, settings: AlgorithmSettings) -> float:
    """Sets `returns` to the lambda-return Y and `advantages` to Y - V. Returns the importance weight."""
    assert episode.reward is not None and episode.reference_logprobs is not None
    log_ratios = logprobs - episode.reference_logprobs
    rewards = token_rewards(episode, episode.reward, settings) - settings.beta * log_ratios
    targets = discounted(rewards + (1 - settings.lam) * np.append(values[1:], 0), settings.lam)
    episode.returns, episode.advantages = targets.astype(np.float32), (targets - values).astype(np.float32)
    was_sampled = episode.sampler_versions.min() >= 0
    behaviour = episode.sampler_logprobs if was_sampled else episode.reference_logprobs
    return float(np.clip(np.exp(min((logprobs - behaviour).sum(), MAX_LOG_RATIO)), *_WEIGHT_BOUNDS))


def q_loss(forward: Forward, beta: float) -> Loss:
    """The squared error of Q. The target already lacks the log-ratio, so only its gradient enters Q."""
    logprobs = forward.outputs["logprobs"]
    errors = beta * (logprobs - logprobs.detach()) - forward.per_action(lambda each: each.advantages)
    return Loss(forward.by_episode.sum(errors.square()))


def v_loss(forward: Forward) -> Loss:
    """The squared error of the critic's values against their targets."""
    errors = forward.outputs["values"] - forward.per_action(lambda each: each.returns)
    return Loss(forward.by_episode.sum(errors.square()))


class DirectQ(OfflineMethod):
    """DQO: offline soft Q-learning, with the policy as the Q-function."""

    async def objectives(self, episodes: list[Episode]) -> tuple[list[Objective], list[Objective]]:
        settings, tokens = self.context.settings, sum(each.action_count for each in episodes)
        logprobs = await self.context.read(POLICY, episodes, "logprobs")
        values = await self.context.read(CRITIC, episodes, "values")
        weights: dict[Example, float] = {
            (episode,): set_targets(episode, own_logprobs, own_values, settings) / tokens
            for episode, own_logprobs, own_values in zip(episodes, logprobs, values, strict=True)
        }
        of_policy = Objective("dqo", frozenset({"logprobs"}), partial(q_loss, beta=settings.beta), weights)
        return [of_policy], [Objective("critic", frozenset({"values"}), v_loss, weights)]
