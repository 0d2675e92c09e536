"""The policy's and the critic's loss on the episodes of a pass. All tensors are [actions]."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.kl import bounded_exp, estimate_kl
from rlhf.algorithms.objective import Forward, Loss, Segments
from rlhf.algorithms.own_parts import own_loss
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings

Terms = tuple[Tensor, Tensor]  # each action's loss, and whether it was clipped
# From log-probabilities, old ones, advantages, and where each episode lies among them.
Surrogate = Callable[[Tensor, Tensor, Tensor, Segments, AlgorithmSettings], Terms]


def _pessimistic(ratio: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> Terms:
    plain = -advantages * ratio
    loss = torch.maximum(plain, -advantages * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high))
    if settings.dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -settings.dual_clip * advantages), loss)
    return loss, loss != plain


def clip(new: Tensor, old: Tensor, advantages: Tensor, _: Segments, settings: AlgorithmSettings) -> Terms:
    """PPO's clipped surrogate loss, with one ratio for each token."""
    return _pessimistic(bounded_exp(new - old), advantages, settings)


def gspo(
    new: Tensor, old: Tensor, advantages: Tensor, episodes: Segments, settings: AlgorithmSettings
) -> Terms:
    """GSPO: every token has the episode's ratio as its value, and its own gradient."""
    ratio = episodes.spread(episodes.mean(new.detach() - old).clamp(max=10.0).exp())
    return _pessimistic(ratio * (new - new.detach()).exp(), advantages, settings)


def cispo(new: Tensor, old: Tensor, advantages: Tensor, _: Segments, settings: AlgorithmSettings) -> Terms:
    """CISPO: a policy gradient weighed by the clipped ratio, so that every token keeps a gradient."""
    ratio = bounded_exp(new.detach() - old)
    weight = ratio.clamp(settings.weight_min, settings.weight_max)
    return -weight * advantages * new, weight != ratio


def reinforce(new: Tensor, old: Tensor, advantages: Tensor, *_: object) -> Terms:
    """REINFORCE, weighed by a ratio that is 1 in a step's first update and keeps later ones unbiased."""
    return -bounded_exp(new.detach() - old) * advantages * new, torch.zeros_like(new, dtype=torch.bool)


def clip_units(forward: Forward, old: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> Terms:
    """PPO's clipped loss with one ratio for each turn or episode. An episode's turns weigh the same."""
    new = forward.outputs["logprobs"]
    units, weights = forward.by_episode, torch.ones_like(old)
    if settings.ratio_per == "turn":
        turns = [np.diff(each.turn_ends, prepend=0) for each in forward.episodes]
        units = Segments(np.concatenate(turns), new.device)
        weights = units.spread(forward.constant(np.concatenate([each.mean() / each for each in turns])))
    losses, clipped = _pessimistic(units.spread(bounded_exp(units.sum(new - old))), advantages, settings)
    return weights * losses, clipped


SURROGATES: dict[str, Surrogate] = {"clip": clip, "gspo": gspo, "cispo": cispo, "reinforce": reinforce}


def can_change_gradient(episode: Episode, settings: AlgorithmSettings) -> bool:
    """Whether the episode is worth a forward pass. With zero advantages and no other term, it is not."""
    assert episode.advantages is not None
    has_kl_term = settings.kl_coef > 0 and settings.kl_in != "reward"
    has_other_terms = has_kl_term or settings.entropy_coef > 0 or settings.loss not in SURROGATES
    return has_other_terms or bool(episode.advantages.any())


def policy_loss(forward: Forward, settings: AlgorithmSettings) -> Loss:
    """The policy's whole loss: the surrogate with importance correction, the KL term and entropy bonus."""
    logprobs, episodes = forward.outputs["logprobs"], forward.by_episode
    # In a step's first update the policy still is the old policy, so no separate pass was made.
    old = forward.per_action(lambda each: each.old_logprobs, otherwise=logprobs.detach())
    sampled = forward.per_action(lambda each: None if each.uncorrected else each.sampler_logprobs, old)

    def kl_penalty(at: Tensor) -> Tensor:
        reference = forward.per_action(lambda each: each.reference_logprobs)
        return settings.kl_coef * estimate_kl(at, reference, settings.estimator)

    advantages = forward.per_action(lambda each: each.advantages)
    if settings.kl_coef > 0 and settings.kl_in == "advantage":
        advantages = advantages - kl_penalty(old)
    if settings.ratio_per == "token":
        surrogate = SURROGATES.get(settings.loss, own_loss)
        losses, clipped = surrogate(logprobs, old, advantages, episodes, settings)
    else:
        losses, clipped = clip_units(forward, old, advantages, settings)
    weights = mismatch_weights(old, sampled, episodes, settings)
    losses = weights * losses
    if settings.kl_coef > 0 and settings.kl_in == "loss":
        losses = losses + kl_penalty(logprobs)
    if settings.entropy_coef > 0:
        losses = losses - settings.entropy_coef * forward.outputs["entropies"]
    return Loss(episodes.sum(losses), {"clipped_share": clipped, "correction_weight": weights})


def value_loss(forward: Forward, value_clip: float | None) -> Loss:
    """The critic's squared error against the returns, optionally with PPO's value clipping."""
    values, returns = forward.outputs["values"], forward.per_action(lambda each: each.returns)
    errors = plain = (values - returns).square()
    if value_clip is not None:
        old = forward.per_action(lambda each: each.values)
        errors = torch.maximum(plain, (values.clamp(old - value_clip, old + value_clip) - returns).square())
    return Loss(forward.by_episode.sum(errors) / 2, {"clipped_share": errors != plain})


def mismatch_weights(
    old_logprobs: Tensor, sampler_logprobs: Tensor, episodes: Segments, settings: AlgorithmSettings
) -> Tensor:
    """Importance sampling weights (TIS, or masked) for the sampler mismatch. All tensors are [actions]."""
    log_ratio = old_logprobs - sampler_logprobs
    ratio = bounded_exp(log_ratio)
    match settings.importance_correction:
        case "none":
            return torch.ones_like(ratio)
        case "token_truncated":
            return ratio.clamp(max=settings.correction_cap)
        case "sequence_truncated":
            return episodes.spread(bounded_exp(episodes.sum(log_ratio)).clamp(max=settings.correction_cap))
        case "token_masked":
            tested = ratio
        case "sequence_masked":
            tested = episodes.spread(bounded_exp(episodes.mean(log_ratio)))
    return ratio * ((tested >= settings.correction_low) & (tested <= settings.correction_high))
