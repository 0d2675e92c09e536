"""The policy's divergence from the reference: its single-sample estimates, and its coefficient."""

from statistics import fmean

from torch import Tensor

from rlhf.algorithms.objective import Forward
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings, KlEstimator

# A log-ratio is bounded before it is exponentiated: an overflow gives NaN gradients even where it is masked.
MAX_LOG_RATIO = 20.0


def bounded_exp(log_ratio: Tensor) -> Tensor:
    """Turns a log-ratio into a ratio that cannot overflow."""
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def reference_log_ratios(forward: Forward) -> Tensor:
    """By how much each action's log-probability exceeds the reference's."""
    return forward.outputs["logprobs"] - forward.per_action(lambda each: each.reference_logprobs)


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """The k1, k2 or k3 estimate of the KL at each token. All tensors are [actions]."""
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    difference = difference.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return ((-difference).expm1() + difference).clamp(max=10.0)


def adapted_kl_coef(episodes: list[Episode], settings: AlgorithmSettings) -> float:
    """The next step's coefficient, moved towards the one that holds the KL at its target."""
    differences = [
        episode.old_logprobs - episode.reference_logprobs
        for episode in episodes
        if episode.old_logprobs is not None and episode.reference_logprobs is not None
    ]
    if settings.kl_target is None or not differences:
        return settings.kl_coef
    kl = fmean(row.mean() if settings.kl_target_per == "token" else row.sum() for row in differences)
    error = min(max(kl / settings.kl_target - 1, -0.2), 0.2)
    # A batch longer than the horizon must not push the coefficient below 0.
    return settings.kl_coef * (1 + error * min(len(differences) / settings.kl_horizon, 1.0))
