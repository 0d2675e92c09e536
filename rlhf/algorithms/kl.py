"""Single-sample estimates of the policy's divergence from the reference."""

from torch import Tensor

from rlhf.recipe.schema import KlEstimator

# A log-ratio is bounded before it is exponentiated: an overflow gives NaN gradients even where it is masked.
MAX_LOG_RATIO = 20.0


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """All tensors are [actions]."""
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    difference = difference.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return ((-difference).expm1() + difference).clamp(max=10.0)
