"""Importance weights for the gap between the policy that sampled and the one that learns."""

import torch
from torch import Tensor

from rlhf.algorithms.kl import bounded_exp
from rlhf.algorithms.segments import Segments
from rlhf.recipe.algorithm import AlgorithmSettings


def mismatch_weights(
    old_logprobs: Tensor, sampler_logprobs: Tensor, episodes: Segments, settings: AlgorithmSettings
) -> Tensor:
    """Constant factors on the policy's loss. All tensors are [actions]."""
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
