"""The policy's and the critic's loss on one episode. All tensors are [actions]."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlhf.algorithms.correction import mismatch_weights
from rlhf.algorithms.kl import bounded_exp, estimate_kl
from rlhf.algorithms.objective import Forward, Loss
from rlhf.algorithms.own_parts import own_loss
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings

# From log-probabilities, old ones and advantages to each action's loss and whether it was clipped.
Surrogate = Callable[[Tensor, Tensor, Tensor, AlgorithmSettings], tuple[Tensor, Tensor]]


def _pessimistic(ratio: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    plain = -advantages * ratio
    loss = torch.maximum(plain, -advantages * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high))
    if settings.dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -settings.dual_clip * advantages), loss)
    return loss, loss != plain


def clip(new: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    return _pessimistic(bounded_exp(new - old), advantages, settings)


def gspo(new: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """Every token has the episode's ratio as its value, and its own gradient."""
    ratio = (new.detach() - old).mean().clamp(max=10.0).exp() * (new - new.detach()).exp()
    return _pessimistic(ratio, advantages, settings)


def cispo(new: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    ratio = bounded_exp(new.detach() - old)
    weight = ratio.clamp(settings.weight_min, settings.weight_max)
    return -weight * advantages * new, weight != ratio


def reinforce(new: Tensor, old: Tensor, advantages: Tensor, _: AlgorithmSettings) -> tuple[Tensor, Tensor]:
    """The ratio is 1 in a step's first update, and keeps the later ones unbiased."""
    return -bounded_exp(new.detach() - old) * advantages * new, torch.zeros_like(new, dtype=torch.bool)


def clip_units(
    new: Tensor, old: Tensor, advantages: Tensor, ends: list[int], settings: AlgorithmSettings
) -> tuple[Tensor, Tensor]:
    """One ratio for each run of actions up to one of `ends`. Every such unit weighs the same."""
    ratios, weights = [], []
    for unit in (new - old).tensor_split(ends[:-1]):
        ratios.append(bounded_exp(unit.sum()).expand_as(unit))
        weights.append(torch.full_like(unit, len(new) / (len(unit) * len(ends))))
    losses, clipped = _pessimistic(torch.cat(ratios), advantages, settings)
    return torch.cat(weights) * losses, clipped


SURROGATES: dict[str, Surrogate] = {"clip": clip, "gspo": gspo, "cispo": cispo, "reinforce": reinforce}


def can_change_gradient(episode: Episode, settings: AlgorithmSettings) -> bool:
    assert episode.advantages is not None
    has_kl_term = settings.kl_coef > 0 and settings.kl_in != "reward"
    has_other_terms = has_kl_term or settings.entropy_coef > 0 or settings.loss not in SURROGATES
    return has_other_terms or bool(episode.advantages.any())


def policy_loss(forward: Forward, settings: AlgorithmSettings) -> Loss:
    episode, logprobs = forward.episode, forward.outputs["logprobs"]
    constant = logprobs.detach().new_tensor
    # In a step's first update the policy still is the old policy, so no separate pass was made.
    old = logprobs.detach() if episode.old_logprobs is None else constant(episode.old_logprobs)

    def kl_penalty(at: Tensor) -> Tensor:
        return settings.kl_coef * estimate_kl(at, constant(episode.reference_logprobs), settings.estimator)

    advantages = constant(episode.advantages)
    if settings.kl_coef > 0 and settings.kl_in == "advantage":
        advantages = advantages - kl_penalty(old)
    if settings.ratio_per == "token":
        surrogate, clipped = SURROGATES.get(settings.loss, own_loss)(logprobs, old, advantages, settings)
    else:
        ends = episode.turn_ends if settings.ratio_per == "turn" else [len(logprobs)]
        surrogate, clipped = clip_units(logprobs, old, advantages, ends, settings)
    weights = mismatch_weights(
        old, old if episode.uncorrected else constant(episode.sampler_logprobs), settings
    )
    losses = weights * surrogate
    if settings.kl_coef > 0 and settings.kl_in == "loss":
        losses = losses + kl_penalty(logprobs)
    if settings.entropy_coef > 0:
        losses = losses - settings.entropy_coef * forward.outputs["entropies"]
    return Loss(losses.sum(), {"clipped_share": clipped, "correction_weight": weights})


def value_loss(forward: Forward, value_clip: float | None) -> Loss:
    values = forward.outputs["values"]
    old, returns = (
        values.detach().new_tensor(each) for each in (forward.episode.values, forward.episode.returns)
    )
    errors = plain = (values - returns).square()
    if value_clip is not None:
        errors = torch.maximum(plain, (values.clamp(old - value_clip, old + value_clip) - returns).square())
    return Loss(errors.sum() / 2, {"clipped_share": errors != plain})
