"""The loss of one episode, given the log-probabilities that the learner has just computed for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.correction import mismatch_weights
from rlhf.algorithms.kl import bounded_exp, estimate_kl
from rlhf.episode import Episode
from rlhf.recipe.schema import AlgorithmSettings


@dataclass(frozen=True)
class EpisodeLoss:
    total: Tensor  # summed over the episode's actions
    per_action: dict[str, Tensor]  # statistics, each [actions]; reported as means over all actions


def clipped_loss(ratio: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> Tensor:
    """PPO's pessimistic surrogate. All tensors are [actions]."""
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    loss = torch.maximum(-advantages * ratio, -advantages * clipped)
    if settings.dual_clip is None:
        return loss
    return torch.where(advantages < 0, torch.minimum(loss, -settings.dual_clip * advantages), loss)


def has_kl_loss(settings: AlgorithmSettings) -> bool:
    return settings.kl_in == "loss" and settings.kl_coef > 0


def can_change_gradient(episode: Episode, settings: AlgorithmSettings) -> bool:
    assert episode.advantages is not None
    return has_kl_loss(settings) or bool(episode.advantages.any())


def policy_loss(logprobs: Tensor, episode: Episode, settings: AlgorithmSettings) -> EpisodeLoss:
    """`logprobs` is [actions], and the only tensor with a gradient."""
    constant = logprobs.detach().new_tensor
    # In a step's first update the policy still is the old policy, so no separate pass was made.
    old = logprobs.detach() if episode.old_logprobs is None else constant(episode.old_logprobs)
    sampler, advantages = constant(episode.sampler_logprobs), constant(episode.advantages)
    ratio = bounded_exp(logprobs - old)
    surrogate = clipped_loss(ratio, advantages, settings)
    weights = mismatch_weights(old, sampler, settings)
    losses = weights * surrogate
    if has_kl_loss(settings):
        reference = constant(episode.reference_logprobs)
        losses = losses + settings.kl_coef * estimate_kl(logprobs, reference, settings.estimator)
    statistics = {"clipped_share": surrogate != -advantages * ratio, "correction_weight": weights}
    return EpisodeLoss(losses.sum(), statistics)
