"""Importance weights for the gap between the policy that sampled and the one that learns."""

import torch
from torch import Tensor

from rlhf.algorithms.kl import bounded_exp
from rlhf.recipe.algorithm import AlgorithmSettings


def mismatch_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, settings: AlgorithmSettings) -> Tensor:
    """Constant factors on one episode's policy loss. All tensors are [actions]."""
    log_ratio = old_logprobs - sampler_logprobs
    ratio = bounded_exp(log_ratio)
    match settings.correction:
        case "none":
            return torch.ones_like(ratio)
        case "token_truncated":
            return ratio.clamp(max=settings.correction_cap)
        case "sequence_truncated":
            return bounded_exp(log_ratio.sum()).clamp(max=settings.correction_cap).expand_as(ratio)
        case "token_masked":
            judged = ratio
        case "sequence_masked":
            judged = bounded_exp(log_ratio.mean())
    return ratio * ((judged >= settings.correction_low) & (judged <= settings.correction_high))
